"""One module per library. Each has a function per task, which takes a workload and gives a dict of
the forms in which that library can run it. A form is a function of a batch's number."""
