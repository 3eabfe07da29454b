"""LSTM, GRU and RNN layers, whole sequences at a time."""
