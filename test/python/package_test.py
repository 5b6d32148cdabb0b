"""The Python package, beside PyTorch and ONNX Runtime. test/install/check runs this on the wheel.

tools/pytorch --sluice test/python/package_test.py
"""

import copy
import gc
import json
import os
import pathlib
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest

import numpy as np
import onnx
import onnxruntime
import safetensors.torch
import sluice
import timm
import tokenizers
import torch
import torchvision
import transformers
from models import Tagger, VqVae
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

HERE = pathlib.Path(__file__).parent
SGD = {"sgd": {"lr": 0.1}}
MLP = {"mlp": {"widths": [4, 8, 3]}}
BARE = {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE}


def classes(rows=6):
    return {"input": torch.randn(rows, 4), "target": torch.randint(3, (rows,))}


def words(rows=6):
    return {"input": torch.randint(7, (rows, 5)), "target": torch.randint(7, (rows, 5))}


def python(*arguments):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], check=True, text=True, stdout=subprocess.PIPE
    ).stdout


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Case(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.path = self.folder / "net.onnx"

    def refused(self, pattern):
        return self.assertRaisesRegex(sluice.InvalidError, pattern)

    def follow(self, model, batches, loss_of, **keys):
        """Steps of SGD with weight decay, which would move a parameter that should have no gradient."""
        settings = {"lr": 0.1, "weight_decay": 0.1}
        program = sluice.compile(model, batches[0], optimizer={"sgd": settings}, **keys)
        reference = copy.deepcopy(model)
        optimizer = torch.optim.SGD(reference.parameters(), **settings)
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(reference, batch)
            loss.backward()
            optimizer.step()
            assert_close(program.step(**batch)["loss"], loss, rtol=1e-4, atol=1e-5)
        assert_close(program.weights(), reference.state_dict(), rtol=1e-3, atol=1e-5)
        return program, reference.eval()


class Export(Case):
    def test_keeps_what_a_bare_export_loses(self):
        def loss_of(model, batch):
            return functional.cross_entropy(model(batch["input"]).transpose(1, 2), batch["target"])

        program, reference = self.follow(Tagger(), [words(), words(), words(4)], loss_of)
        ids = words(1)["input"]
        assert_close(program.predict(input=ids)["output"], reference(ids))
        program.save_onnx(self.path)
        onnx.checker.check_model(self.path, full_check=True)
        served = onnxruntime.InferenceSession(self.path).run(None, {"input": ids.numpy()})[0]
        assert_close(torch.from_numpy(served), reference(ids))

    def test_trains_a_vq_vae(self):
        batches = [{"x": torch.randn(4, 3, 8, 8)} for _ in range(3)]
        self.follow(
            VqVae(),
            batches,
            lambda model, batch: model(**batch)["loss"],
            loss=[{"kind": "model", "output": "loss"}],
        )

    def test_the_new_operators_have_pytorchs_gradients(self):
        """The export's own check compares them."""
        rois = torch.tensor([[0, 0.3, 1, 3.5, 2.5], [1, -1, 0.2, 2, 9]])
        functions = [
            lambda x: sum(f(x.tanh() * 0.9) for f in (torch.asin, torch.acos, torch.atan)),
            lambda x: torch.einsum("bcij,bdik->bcdjk", x, x).logsumexp((1, 3)),
            lambda x: (
                x.topk(2, 2)[0] + x.scatter(2, x.topk(2, 2, largest=False)[1], x[:, :, :2] * 3)[:, :, 1:3]
            ),
            lambda x: functional.fold(x.flatten(2).repeat(1, 2, 1), (5, 3), (2, 2), padding=(0, 1)),
            lambda x: functional.cross_entropy(
                x, x[:, 0].gt(0).long(), torch.tensor([1.0, 3]), reduction="none"
            ),
            lambda x: functional.adaptive_avg_pool2d(x, (3, 5)) + functional.adaptive_avg_pool2d(x, 2).sum(),
            lambda x: functional.rms_norm(x, [4]).diff(dim=2, prepend=x[:, :, :1]),
            lambda x: functional.gumbel_softmax(torch.cdist(x[:, 0], x[:, 1]), hard=True),
            lambda x: functional.nll_loss(x, x[:, 0].gt(0).long(), ignore_index=1),
            lambda x: x + torch.randn_like(x) * x * torch.rand(x.shape),
            lambda x: torchvision.ops.roi_align(x, rois, 2, sampling_ratio=2, aligned=True),
        ]
        for number, function in enumerate(functions):
            with self.subTest(number):
                sluice.export(
                    nn.Sequential(nn.Conv2d(2, 2, 1), Function(function)),
                    {"x": torch.randn(3, 2, 4, 4)},
                    self.path,
                )
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            with self.subTest(kind):
                layer = kind(4, 3, num_layers=2, dropout=0.5, bidirectional=True, batch_first=True)
                sluice.export(layer, {"x": torch.randn(3, 5, 4)}, self.path)

    def test_follows_a_spectral_norms_iteration(self):
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        self.follow(
            model,
            [classes() for _ in range(3)],
            lambda model, batch: functional.cross_entropy(model(batch["input"]), batch["target"]),
        )

    def test_leaves_the_module_as_it_was(self):
        model, example = Tagger(), {"input": words()["input"]}
        before, generator = copy.deepcopy(model), torch.get_rng_state()
        sluice.export(model, example, self.path)
        onnx.checker.check_model(self.path, full_check=True)
        assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert_close(torch.get_rng_state(), generator)
        self.assertEqual(
            [each.training for each in model.modules()], [each.training for each in before.modules()]
        )
        self.assertTrue(all(parameter.grad is None for parameter in model.parameters()))

    def test_random_layers_have_their_rates_in_training_alone(self):
        for layer, together in (
            (nn.Dropout(0.25), 1),
            (timm.layers.DropPath(0.25), 4),
            (nn.Dropout1d(0.25), 4),
        ):
            with self.subTest(layer):
                shares = Function(
                    lambda y: {"mean": y.mean(), "zeros": y.eq(0).float().mean(), "alike": y.var(2).mean()}
                )
                model = nn.Sequential(nn.PReLU(), layer, shares)
                x = torch.ones(20000, 1, 4)
                terms = [{"kind": "model", "output": name} for name in ("mean", "zeros", "alike")]
                program = sluice.compile(model, {"x": x}, loss=terms, optimizer=SGD)
                first, second = program.step(x=x), program.step(x=x)
                self.assertAlmostEqual(first["loss/0_model"], 1, delta=0.02)
                self.assertAlmostEqual(first["loss/1_model"], 0.25, delta=0.015)
                self.assertEqual(first["loss/2_model"] < 1e-6, together == 4)
                self.assertNotEqual(first["loss/1_model"], second["loss/1_model"])
                self.assertEqual(program.predict(x=x)["zeros"], 0)

    def test_names_the_first_layer_that_differs(self):
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda _, x: x * 2)
            backward = staticmethod(lambda _, dy: -dy)

        def while_tracing(x):
            return x * (2 if torch.jit.is_tracing() else 1)

        for function, kind in ((Reverse.apply, "gradient"), (while_tracing, "output")):
            model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Function(function), nn.Linear(4, 3))
            nn.init.zeros_(model[3].weight)
            with self.refused(f'first differs at the layer "2" \\(Function\\), whose {kind}'):
                sluice.export(model, {"input": torch.randn(5, 4)}, self.path)
        self.assertFalse(self.path.exists())

    def test_refuses_what_a_trace_would_freeze(self):
        for function, cause in (
            (
                lambda x: x if x.sum() > -99 else -x,
                "package_test.py:\\d+: Python reads a value that depends on",
            ),
            (lambda x: x if torch.rand([]) < 0.999 else -x, "depends on a random number"),
            (lambda x: x * (random.random() < 2), "draws a number from `random`"),
        ):
            with self.refused(cause):
                sluice.export(
                    nn.Sequential(nn.Linear(4, 4), Function(function)),
                    {"input": torch.randn(5, 4)},
                    self.path,
                )
        with self.refused("depends on num_batches_tracked"):
            sluice.export(nn.BatchNorm1d(4, momentum=None), {"input": torch.randn(5, 4)}, self.path)

    def test_attention_drops_in_training_and_a_layer_may_in_evaluation(self):
        def attend(x):
            return functional.scaled_dot_product_attention(x * 0, x, x, dropout_p=0.25).eq(0).float().mean()

        x = torch.ones(20000, 1, 1, 1)
        model = nn.Sequential(nn.PReLU(), Function(lambda x: attend(x) + 0 * x.sum()))
        program = sluice.compile(model, {"x": x}, loss=[{"kind": "model", "output": "output"}], optimizer=SGD)
        self.assertAlmostEqual(program.step(x=x)["loss"], 0.25, delta=0.015)
        model = nn.Sequential(nn.PReLU(), Function(lambda x: functional.dropout(x, 0.25, training=True)))
        always = sluice.compile(model, {"x": x, "target": x}, loss="mse", optimizer=SGD)
        self.assertAlmostEqual(always.predict(x=x)["output"].eq(0).float().mean(), 0.25, delta=0.015)
        always.save_onnx(self.path)
        runtime = onnxruntime.InferenceSession(self.path, disabled_optimizers={"EliminateDropout"})
        served = runtime.run(None, {"x": x.numpy()})[0]
        self.assertAlmostEqual((served == 0).mean(), 0.25, delta=0.015)

    def test_draws_have_their_ranges(self):
        x = torch.zeros(20000, 1)
        for draw, mean, deviation in (
            (lambda x: torch.randint(-1, 2, x.shape), 0.0, (2 / 3) ** 0.5),
            (lambda x: torch.randint_like(x, -3, -1), -2.5, 0.5),
            (lambda x: torch.normal(1.0, 2.0, x.shape), 1.0, 2.0),
            (lambda x: torch.empty_like(x).uniform_(-1, 5), 2.0, 3**0.5),
        ):
            drawn = sluice.compile(Function(lambda x, draw=draw: x + draw(x)), {"x": x}).predict(x=x)[
                "output"
            ]
            assert_close([drawn.mean().item(), drawn.std().item()], [mean, deviation], atol=0.05, rtol=0)

    def test_losses_and_bounds_hold_at_their_extremes(self):
        class Extreme(nn.Module):
            def __init__(self):
                super().__init__()
                self.logits = nn.Parameter(torch.tensor([200.0, -200, 18, 1]))

            def forward(self, x):
                z = self.logits + 0 * x
                sure = functional.binary_cross_entropy_with_logits(
                    z, (x > 0).float(), pos_weight=x[0] * 0 + 2
                )
                rest = functional.smooth_l1_loss(z, x, beta=2) + functional.logsigmoid(z).mean()
                return sure + rest + z.clamp(0, 1).mean()

        model, x = Extreme(), torch.randn(3, 4)
        program = sluice.compile(model, {"x": x}, loss=[{"kind": "model", "output": "output"}], optimizer=SGD)
        assert_close(program.step(x=x)["loss"], (loss := model(x)).detach())
        loss.backward()
        assert_close(program.weights()["logits"], model.logits.detach() - 0.1 * model.logits.grad)

    def test_an_input_goes_to_the_parameter_of_its_name(self):
        class Masked(nn.Module):
            def forward(self, x, bias=None, mask=None):
                return (x if bias is None else x + bias) * (1 if mask is None else mask)

        example = {"input": torch.randn(5, 4), "mask": torch.randn(5, 4)}
        assert_close(
            sluice.compile(Masked(), example).predict(**example)["output"], example["input"] * example["mask"]
        )
        with self.refused('no place for the input "y"'):
            sluice.compile(nn.Linear(4, 3), {"x": torch.randn(5, 4), "y": torch.randn(5)})

    def test_refuses_state_in_attributes_and_leaves_it(self):
        class Stateful(nn.Linear):
            calls, ready = 0, False

            def __init__(self, counts):
                super().__init__(4, 4)
                self.counts = counts

            def forward(self, x):
                if self.counts:
                    self.calls += 1
                elif not self.ready:
                    self.bias.data.fill_(3)
                    self.ready = True
                return super().forward(x)

        for model, name in ((Stateful(True), "calls"), (Stateful(False), "ready")):
            with self.refused(f"attribute {name}"):
                sluice.export(model, {"input": torch.randn(5, 4)}, self.path)
            self.assertEqual((model.calls, model.ready), (0, False))

    def test_follows_what_python_makes_of_the_batchs_size(self):
        model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x - x[: len(x) // 2].mean(0)))
        x = torch.randn(16, 4)
        assert_close(sluice.compile(model, {"x": x}).predict(x=x)["output"], model(x).detach())

    def test_a_built_in_batch_size_stays_fixed(self):
        model = nn.Sequential(nn.Linear(4, 4), Function(lambda x: x + torch.arange(5.0)[:, None]))
        sluice.export(model, {"input": torch.randn(5, 4)}, self.path)
        with self.refused("exported for a batch of 5"):
            sluice.compile(self.path).predict(input=torch.randn(3, 4))


class Programs(Case):
    def test_takes_and_gives_numpy(self):
        batch = {name: tensor.numpy() for name, tensor in classes().items()}
        program = sluice.compile(None, batch, model=MLP, optimizer=SGD)
        weights = program.weights()
        first, first_bias, second, second_bias = (
            weights[name] for name in sorted(weights, key=lambda name: name.replace("bias", "z"))
        )
        x = np.asfortranarray(batch["input"], np.float64)
        x.flags.writeable = False
        logits = program.predict(input=x)["output"]
        self.assertIsInstance(logits, np.ndarray)
        del program
        gc.collect()
        np.testing.assert_allclose(
            logits, np.maximum(x @ first.T + first_bias, 0) @ second.T + second_bias, atol=1e-6
        )

    def test_resumes_and_replaces_weights(self):
        batch = classes()
        program, other = (
            sluice.compile(None, batch, model=MLP, optimizer={"adamw": {}}, seed=seed) for seed in (0, 1)
        )
        self.assertIsNone(other.restore(self.folder))
        program.step(**batch)
        other.set_weights(program.weights())
        assert_close(other.evaluate(**batch), program.evaluate(**batch))
        program.save(self.folder)
        self.assertEqual(other.restore(self.folder), 1)
        for each in (program, other):
            each.step(**batch)
        assert_close(other.weights(), program.weights(), rtol=0, atol=0)

    def test_a_refusal_names_the_cause_and_changes_nothing(self):
        batch = classes()
        for keys, cause in (
            ({"optimiser": SGD}, 'unknown key "optimiser"'),
            ({"optimizer": SGD, "epochs": 2}, "epochs: this key is for `sluice run`"),
            ({"optimizer": SGD | {"schedule": {"cosine": {}}}}, "give `steps`"),
        ):
            with self.refused(cause):
                sluice.compile(None, batch, model=MLP, **keys)
        program = sluice.compile(None, batch, model=MLP, optimizer=SGD)
        before = program.weights()
        for change, cause in (
            ({"target": torch.full((6,), 3)}, "has the class 3"),
            ({"target": torch.zeros(6)}, '"target" is f32'),
            ({"extra": torch.zeros(6)}, 'no input "extra"'),
            ({"input": ["text"] * 6}, '"input" must be an array of numbers'),
        ):
            with self.refused(cause):
                program.step(**batch | change)
        assert_close(program.weights(), before, rtol=0, atol=0)
        program.close()
        with self.refused("closed"):
            program.step(**batch)

    def test_never_mixes_two_runs(self):
        def fresh(seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(4, 3), Function(lambda x: x * model.scale))
            model.register_buffer("scale", torch.randn(3))
            return sluice.compile(model, classes(), optimizer=SGD)

        first = fresh(0)
        first.step(**classes())
        first.save(self.folder)
        first.save(f"{self.folder}/")
        with self.refused("another run"):
            fresh(0).save(self.folder)
        with self.refused("buffer scale had other values"):
            fresh(1).restore(self.folder)
        with self.refused("is one checkpoint"):
            fresh(0).restore(self.folder / "step-1")
        self.assertEqual(fresh(0).restore(self.folder), 1)

    def test_a_forked_process_is_refused_and_closes_nothing(self):
        program = sluice.compile(None, classes(), model=MLP, optimizer=SGD)
        if (child := os.fork()) == 0:
            try:
                program.step(**classes())
            except sluice.InvalidError:
                program.close()
                os._exit(7)
            os._exit(0)
        self.assertEqual(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 7)

    def test_leaves_pytorchs_threads_alone(self):
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(3)
        program = sluice.compile(None, classes(), model=MLP, optimizer=SGD, threads=1)
        for _ in range(20):
            program.step(**classes())
        self.assertEqual(torch.get_num_threads(), 3)

    def test_answers_ctrl_c_and_lets_other_threads_run(self):
        batch = {"input": torch.randn(8192, 1024), "target": torch.randint(3, (8192,))}
        program = sluice.compile(
            None, batch, model={"mlp": {"widths": [1024, 1024, 3]}}, optimizer=SGD, threads=1
        )

        def interrupt():
            while not any(thread.name == "sluice_step" for thread in threading.enumerate()):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        with self.assertRaises(KeyboardInterrupt):
            program.step(**batch)
        self.assertTrue(any(thread.name == "sluice_step" for thread in threading.enumerate()))
        self.assertTrue(program.evaluate(**batch)["loss"].isfinite())

    def test_trains_under_torchrun_as_one_process_does(self):
        python(
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            HERE / "two_ranks.py",
            self.folder,
        )
        python(HERE / "two_ranks.py", self.folder)
        alone, *ranks = (torch.load(self.folder / name) for name in ("0 of 1", "0 of 2", "1 of 2"))
        assert_close(ranks, [alone, alone], rtol=1e-4, atol=1e-5)

    def test_generates_and_stops_at_an_error_in_the_stream(self):
        folder = shutil.copytree(HERE / "../job/language/folders/llama", self.folder / "llama")
        size = json.loads((folder / "config.json").read_text())["vocab_size"]
        letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(97 + i): i for i in range(size)}, []))
        letters.decoder = tokenizers.decoders.Fuse()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
        tokenizer.save_pretrained(folder)
        prompt = tokenizer("cab", return_tensors="pt", return_token_type_ids=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.shape[1] :]
        generator, pieces = sluice.Generator(folder, device="cpu"), []
        with self.assertRaises(ZeroDivisionError):
            generator.generate("cab", stream=lambda *_: 1 / 0)
        text = generator.generate(
            "cab", max_tokens=6, temperature=0, stream=lambda _, piece: pieces.append(piece)
        )
        self.assertEqual(text, tokenizer.decode(ids, skip_special_tokens=True))
        self.assertEqual("".join(pieces), text)
        with self.refused('the key "top_q"'):
            generator.generate("cab", top_q=1)


class Runs(Case):
    def run_job(self, data, **keys):
        safetensors.torch.save_file(data, self.folder / "data.st")
        job = {"model": {"onnx": {"path": "net.onnx"}}, "optimizer": SGD, "steps": 3}
        job["data"] = {"train": {"tensors": {"path": "data.st"}}, "batch": 4}
        (self.folder / "job.yaml").write_text(json.dumps(job | keys))
        return python(
            "-m", "sluice", "run", self.folder / "job.yaml", "--out", self.folder / "out", "--overwrite"
        )

    def test_onnx_runtime_gives_our_outputs_from_model_onnx(self):
        block = nn.Sequential(
            nn.Linear(4, 4),
            nn.BatchNorm1d(4),
            nn.LayerNorm(4),
            nn.LayerNorm(4),
            nn.Dropout(),
            timm.layers.DropPath(0.3),
        )
        model, data = nn.Sequential(block, nn.Linear(4, 3)), classes(12)
        names = {
            "input_names": ["input"],
            "output_names": ["output"],
            "dynamic_axes": {"input": {0: "batch"}},
        }
        for export in (
            lambda: sluice.export(model.train(), {"input": data["input"]}, self.path),
            lambda: torch.onnx.export(model.train(), (data["input"],), self.path, **BARE, **names),
        ):
            export()
            self.run_job(data)
            model.load_state_dict(
                safetensors.torch.load_file(self.folder / "out/model.safetensors"), strict=False
            )
            expected = model.eval()(data["input"])
            trained = self.folder / "out/model.onnx"
            onnx.checker.check_model(trained, full_check=True)
            served = onnxruntime.InferenceSession(trained).run(None, {"input": data["input"].numpy()})[0]
            assert_close(torch.from_numpy(served), expected)
            assert_close(sluice.compile(trained).predict(input=data["input"])["output"], expected)


if __name__ == "__main__":
    unittest.main()
