"""The convolution, the recurrence and the gated norm as one op."""
