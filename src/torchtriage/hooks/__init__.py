"""Ways into code that is not ours. They work in Python 3.8."""
