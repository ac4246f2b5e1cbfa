# Rockchip's compiler. It is proprietary, so it is never a dependency. Its wheel asks for a GPU build
# of PyTorch that it does not need: it borrows the one that the tests use.
RKNN := .vendors/rknn

.PHONY: rknn
vendors: rknn

$(RKNN)/.installed: | $(VENV)/.dev
	$(BIN)/python -m venv $(RKNN)
	$(RKNN)/bin/pip install --quiet --no-compile --no-deps rknn-toolkit2==2.5.0
	$(RKNN)/bin/pip install --quiet --no-compile --no-warn-conflicts numpy==1.26.4 onnx==1.18.0 \
		protobuf==4.25.4 onnxruntime==1.20.1 'scipy<1.14' 'opencv-python-headless<4.11' \
		'setuptools<80' psutil ruamel.yaml tqdm fast-histogram
	$(BIN)/python -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' \
		> "$$($(RKNN)/bin/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
	touch $@

rknn: $(RKNN)/.installed
	$(BIN)/python -m tests.vendors.probe $(RKNN)/bin/python rk3588 rk3576 rk3566 rk3568 rv1106
