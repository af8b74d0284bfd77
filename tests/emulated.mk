# The kernel and network tests on processors that QEMU emulates, under Linux.
# make test-arm ARGS="--every 8 -n 2" runs an eighth of them in two processes.
# make test-arm TESTS=tests/cpu runs others.

TESTS := tests/simd tests/cpu tests/ops tests/nn tests/networks
EMULATED := .emulated
ARM := $(abspath $(EMULATED)/arm)
SYSROOT := $(ARM)/aarch64-conda-linux-gnu/sysroot
PYTHON_VERSION = $(shell $(BIN)/python -V | grep -o '3\.[0-9]*')

.PHONY: test-arm test-no-avx qemu

test-arm test-no-avx: test-%: qemu $(EMULATED)/%/bin/emulated-python
	PYTHONPATH=$(CURDIR)/src OMP_WAIT_POLICY=passive $(lastword $^) \
		-m pytest -p sampling $(TESTS) $(ARGS)

qemu:
	@command -v qemu-aarch64 >/dev/null || { echo "Installing Debian's qemu-user"; \
		$(call apt_install,qemu-user); } || { echo "Install qemu-user, and try again."; exit 1; }

# Writes a script that runs Python under QEMU. Python takes the script for its own executable (-0),
# so the processes that tests start are emulated too.
write_launcher = printf '%s\n' '$(SHEBANG)' 'exec $(1) -0 "$$0" $(2) "$$@"' > $@ && chmod +x $@
SHEBANG := \#!/bin/sh

# Nehalem, of 2008, has SSE 4.2 but no AVX or FMA. It runs the ordinary environment's packages.
# A choice of OpenBLAS's kernels that was made for the host must not reach it.
$(EMULATED)/no-avx/bin/emulated-python: $(INSTALLED)
	mkdir -p $(@D)
	ln -sf $(abspath $(VENV)/pyvenv.cfg $(VENV)/lib) $(EMULATED)/no-avx
	$(call write_launcher,qemu-x86_64 -cpu Nehalem -U OPENBLAS_CORETYPE,$(abspath $(BIN)/python))

# Neoverse N1 is the core of Graviton 2 and Ampere Altra. PyTorch and LLVM look the processor up in
# /proc and /sys, and PyTorch crashes on the host's answers, so the guest gets files of its own.
$(EMULATED)/arm/bin/emulated-python: $(ARM)/.installed
	mkdir -p $(SYSROOT)/proc
	cd /sys/devices/system/cpu && for cpu in cpu[0-9]*; do \
		registers=$(SYSROOT)$$PWD/$$cpu/regs/identification; \
		mkdir -p $$registers && echo 0x414fd0c1 > $$registers/midr_el1; \
		printf '%s\t: %s\n' processor $${cpu#cpu} Features 'fp asimd atomics asimddp' \
			'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x4 'CPU part' 0xd0c \
			'CPU revision' 1; echo; \
	done > $(SYSROOT)/proc/cpuinfo
	$(call write_launcher,qemu-aarch64 -cpu neoverse-n1 -L $(SYSROOT) \
		-E LD_LIBRARY_PATH=$(ARM)/lib,$(ARM)/bin/python)

# conda-forge has a Python for AArch64 with its C and C++ libraries, and pip fetches the wheels.
$(ARM)/.installed: pyproject.toml | $(INSTALLED)
	@command -v micromamba >/dev/null || { echo "Install micromamba, and try again."; exit 1; }
	@echo "Installing Python and PyTorch for AArch64 into $(ARM), 5 GB"
	@rm -rf $(ARM)
	@CONDA_OVERRIDE_GLIBC=2.28 micromamba create -q -y -p $(ARM) --platform linux-aarch64 \
		--override-channels -c conda-forge \
		python=$(PYTHON_VERSION) libstdcxx sysroot_linux-aarch64=2.28
	@$(BIN)/pip install -q --upgrade --target $(ARM)/lib/python$(PYTHON_VERSION)/site-packages \
		--only-binary :all: --platform manylinux2014_aarch64 \
		$(patsubst %,--platform manylinux_2_%_aarch64,$(shell seq 28 -1 17)) \
		$(TORCH) . expecttest hypothesis onnx onnxscript pytest pytest-xdist
	@touch $@
