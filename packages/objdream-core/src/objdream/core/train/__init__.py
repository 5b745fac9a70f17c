"""Training a run: deciding what each stage has to do, planning its time, and running it."""
