rnn: lstm
