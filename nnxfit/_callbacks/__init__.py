"""What can happen between steps. The public classes hold settings, from which each run builds its actions."""
