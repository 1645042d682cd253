"""Each engine at its best. `prepare` does all that can be done ahead of time, and `load` is what a service does.

An engine is imported only inside these functions, because its import is part of its start-up.
"""

import os
import sys


class Castiron:
    package = "castiron"

    def __init__(self, precision=None):
        self.title = f"castiron {precision}" if precision else "castiron"
        self.options = {"precision": precision} if precision else {}

    def prepare(self, source, folder, threads, **options):
        import castiron

        castiron.compile(source, os.path.join(folder, "model.iron"), **self.options, **options)

    @staticmethod
    def load(source, folder, threads):
        import castiron

        model = castiron.load(os.path.join(folder, "model.iron"), threads=threads)
        return lambda inputs: list(model.run(inputs).values())


class OnnxRuntime:
    """Starts from its saved optimised model, whose weights are pre-packed and mapped."""

    title, package = "ONNX Runtime", "onnxruntime"

    @staticmethod
    def prepare(source, folder, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # it warns that the saved model suits only this CPU
        options.optimized_model_filepath = os.path.join(folder, "optimized.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
        options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "1024")
        options.add_session_config_entry("session.save_external_prepacked_constant_initializers", "1")
        onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])

    @staticmethod
    def load(source, folder, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        path = os.path.join(folder, "optimized.onnx")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)


class OpenVino:
    """Starts from its cache, which the first load fills, and copies neither inputs nor outputs."""

    title, package = "OpenVINO", "openvino"

    @staticmethod
    def prepare(source, folder, threads):
        OpenVino.load(source, folder, threads)

    @staticmethod
    def load(source, folder, threads):
        sys.modules["openvino_telemetry"] = None  # OpenVINO then does without it, and sends no reports
        import openvino

        settings = {
            "CACHE_DIR": folder,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
        }
        request = openvino.Core().compile_model(source, "CPU", settings).create_infer_request()
        return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


OURS = {"default": Castiron(), "high": Castiron("high"), "medium": Castiron("medium")}  # by precision
PEERS = {"onnxruntime": OnnxRuntime, "openvino": OpenVino}
ENGINES = OURS | PEERS
