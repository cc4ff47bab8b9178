"""`fit`: checks the arguments and assembles the parts."""
