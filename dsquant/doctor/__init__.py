"""Whether this machine can run dsquant, and the cure for whatever it lacks."""
