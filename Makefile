# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
DEV := .venv/bin
PACKAGES := cli evaluation export files models plugin_bridge runtime training
SYSTEM_PACKAGES := gcc g++ libc6-dev python3-dev python3-venv git ffmpeg sox libportaudio2 libasound2-plugins \
	pulseaudio pulseaudio-utils pipewire pipewire-pulse wireplumber dbus

.PHONY: demo test lint system-packages

demo: .venv-demo/ready
	.venv-demo/bin/diffbuf demo

test: system-packages .venv/ready
	$(DEV)/pytest

# The checkers need the folders under their installed names.
lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	mkdir -p build/names/diffbuf
	$(foreach package,$(PACKAGES),ln -sfn ../../../$(package) build/names/diffbuf/$(package);)
	MYPYPATH=build/names $(DEV)/mypy $(PACKAGES:%=-p diffbuf.%)
	PYTHONPATH=build/names $(DEV)/lint-imports --no-cache

# On Debian and Ubuntu. Elsewhere, the tests that need a missing program are skipped.
system-packages:
	@if command -v apt-get >/dev/null && ! dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1; then \
		run="$$([ $$(id -u) = 0 ] || echo sudo) env DEBIAN_FRONTEND=noninteractive apt-get"; \
		$$run update -q && $$run install -qy --no-install-recommends $(SYSTEM_PACKAGES); \
	fi

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --editable .
	touch $@

.venv/ready: pyproject.toml | system-packages
	$(PYTHON) -m venv .venv
	$(DEV)/pip install torch==2.13.0
	$(DEV)/pip install --editable '.[dev]'
	touch $@
