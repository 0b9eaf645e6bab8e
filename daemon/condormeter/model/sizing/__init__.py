"""How much memory and disk a batch's next jobs should start with."""
