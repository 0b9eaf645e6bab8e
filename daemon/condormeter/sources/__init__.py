"""From HTCondor to evidence. Only this package imports htcondor2 and classad2."""
