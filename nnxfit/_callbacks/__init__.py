"""What can happen between steps. The public classes are settings; each run makes its own actions of them."""
