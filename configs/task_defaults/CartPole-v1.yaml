iterations: 60
