"""What a call asks for, and its checks. The front process and the workers both use these."""
