"""The policy for a schedd, as HTCondor configuration."""
