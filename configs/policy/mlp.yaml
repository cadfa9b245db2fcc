rnn: null
