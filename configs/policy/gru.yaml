rnn: gru
