"""What lasts across restarts, in the state folder."""
