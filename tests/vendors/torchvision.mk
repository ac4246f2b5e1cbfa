# torchvision needs a newer PyTorch than the tests pin, so it gets an environment of its own.
TORCHVISION := .vendors/torchvision

.PHONY: torchvision record-torchvision bench-regions
vendors: torchvision

$(TORCHVISION)/.installed: | $(BIN)/python
	$(BIN)/python -m venv $(TORCHVISION)
	$(TORCHVISION)/bin/pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1 \
		openvino pytest --editable ".[onnx]"
	touch $@

torchvision: $(TORCHVISION)/.installed
	$(TORCHVISION)/bin/python -m pytest -q tests/vendors/torchvision_live.py

record-torchvision: $(TORCHVISION)/.installed
	$(TORCHVISION)/bin/python -m tests.vendors.record_torchvision > $(TORCHVISION)/recorded.jsonl
	mv $(TORCHVISION)/recorded.jsonl tests/dialects/frameworks/vectors/regions/torchvision.jsonl

bench-regions: $(TORCHVISION)/.installed
	$(TORCHVISION)/bin/poolsmith bench --suite regions --threads 1
