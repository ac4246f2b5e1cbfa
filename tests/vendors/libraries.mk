# Arm's, VeriSilicon's and AMD's own libraries, on x86-64 Debian. They need g++, and Arm's also
# qemu-user and g++-aarch64-linux-gnu. Each target fails on a difference that is not listed, and
# records the library's answers again: `git diff` then shows what has changed. A few listed
# cases read stray memory, and so change from run to run.
JUDGES := tests/vendors/libraries
LIBRARIES := acl timvx miopen

.PHONY: libraries timvx-target $(LIBRARIES)
vendors: libraries
libraries: $(LIBRARIES)

$(LIBRARIES): %: .vendors/%/driver $(VENV)/.dev
	$(BIN)/python -m tests.vendors.libraries.record $*

timvx: timvx-target
timvx-target: .vendors/timvx/driver $(VENV)/.dev
	$(BIN)/pytest -q $(JUDGES)/timvx_live.py

.vendors/acl/packages.txt:
	$(JUDGES)/debian.sh $(@D) trixie arm64 libarm-compute43 libarm-compute-dev \
		libc6 libstdc++6 libgcc-s1 libgomp1

.vendors/acl/driver: $(JUDGES)/acl.cpp $(JUDGES)/wire.h .vendors/acl/packages.txt
	aarch64-linux-gnu-g++ -std=c++17 -w -isystem $(@D)/root/usr/include/aarch64-linux-gnu $< -o $@ \
		$(@D)/root/usr/lib/aarch64-linux-gnu/libarm_compute.so -Wl,--allow-shlib-undefined

# The simulator comes in a wheel (189 MB) that states no licence, so it is never a dependency.
# The libraries in later wheels do not match their driver.
VSI := .vendors/timvx/vsi_sdk/prebuilt-sdk/x86_64_linux

.vendors/timvx/.unpacked: $(JUDGES)/timvx.txt | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --python-version 3.10 --only-binary :all: \
		--require-hashes --requirement $< --dest $(@D)
	$(BIN)/python -m zipfile --extract $(@D)/*.whl $(@D)/wheel
	tar -xzf $(@D)/wheel/acuitylib/vsi_sdk.tar.gz -C $(@D)
	rm -r $(@D)/wheel $(@D)/*.whl
	touch $@

.vendors/timvx/driver: $(JUDGES)/timvx.cpp $(JUDGES)/wire.h .vendors/timvx/.unpacked
	g++ -std=c++17 -w -DVSI_FEAT_OP_MAX_POOL3D -DVSI_FEAT_OP_MAXPOOLWITHARGMAX $< -o $@ \
		-I$(@D)/vsi_sdk/build/install/include -I$(VSI)/include -I$(VSI)/include/ovxlib \
		-L$(VSI)/lib -ltim-vx -Wl,-rpath-link,$(VSI)/lib

.vendors/miopen/packages.txt:
	$(JUDGES)/debian.sh $(@D) sid amd64 libmiopen1 libmiopen-dev libc6 libstdc++6 libgcc-s1 \
		libzstd1 libbz2-1.0 libsqlite3-0 libboost-filesystem1.90.0 libboost-atomic1.90.0

.vendors/miopen/driver: $(JUDGES)/miopen.cpp $(JUDGES)/wire.h $(JUDGES)/miopen_build.py \
		.vendors/miopen/packages.txt | $(BIN)/python
	$(BIN)/python $(JUDGES)/miopen_build.py $(@D)
