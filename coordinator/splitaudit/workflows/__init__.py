"""Each module here carries out one command, such as `audit`, `verify` or `rollout`."""
