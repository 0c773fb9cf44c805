"""Many runs: skip the finished ones, launch the rest, and account for each."""
