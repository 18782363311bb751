"""The decoding loop, and the rules that shape what it picks."""
