"""The C code behind int8 on a CPU, and how it is compiled and called."""
