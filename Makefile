PYTHON ?= python3
BIN := .venv/bin
PACKAGES := core annotate encoder vla deploy[trt] sim

.PHONY: demo test install gl

demo: install
	$(BIN)/objdream demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest

install: .venv/installed gl

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: $(BIN)/uv pyproject.toml $(wildcard packages/*/pyproject.toml)
	$(BIN)/uv pip install --python $(BIN)/python --group dev $(PACKAGES:%=-e 'packages/objdream-%')
	touch $@

# Without a display, MuJoCo renders through EGL.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
GL := libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri
gl:
	@if command -v apt-get >/dev/null && ! dpkg -s $(GL) >/dev/null 2>&1; then \
		echo "Installing headless OpenGL: $(GL)"; \
		$(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(GL); \
	fi
