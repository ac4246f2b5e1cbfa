# Qualcomm's compiler for the Hexagon NPU. It is never a dependency.
QNN := .vendors/qnn

.PHONY: qnn
vendors: qnn

$(QNN)/.installed: | $(VENV)/.dev
	$(BIN)/python -m venv $(QNN)
	$(QNN)/bin/pip install --quiet --no-compile onnxruntime-qnn==2.7.0 onnx
	touch $@

qnn: $(QNN)/.installed
	$(BIN)/python -m tests.vendors.probe $(QNN)/bin/python qnn-htp
