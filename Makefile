# The commands are in tasks.py, which also runs where there is no make.
PYTHON ?= python3
TASKS := demo test lint docs peers bench gpu clean

.PHONY: $(TASKS)
$(TASKS):
	@$(PYTHON) tasks.py $@ $(ARGS)
