"""Trains under each host and engine, with and without measuring. All ranks get the same batches."""

import functools
import os
import sys
import warnings

import accelerate
import torch
import torch.distributed as dist
import transformers
from integrations.engines.models import (
    VOCABULARY,
    Block,
    Language,
    split_by_hand,
    split_by_sequence,
    text,
)
from kit import Classifier, make_trainer
from lightning.pytorch import strategies
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from geomcallbacks import HeldOut, HessianSpectrum, MeasurementWarning, Monitor, geometry_suite
from geomcallbacks.integrations.transformers import GeometryCallback
from geomcallbacks.model.parallel import ranks

STEPS, RATE = 4, 0.05
TRAINING, HELD_OUT = text(4, 0), text(20, 1)


def measures(name, held_out=None):
    suite = geometry_suite(held_out, every=2, dirpath=name, strict=True)
    lean = {"smallest": False, "trace_probes": 0, "density_probes": 0, "tolerance": 0.01}
    few = HeldOut(held_out.data, size=4, batch_size=2) if held_out else None
    return suite + [HessianSpectrum(few, k=1, every=100, **lean)] * bool(few)


def loss_of(net, batch):
    return cross_entropy(net(batch[0]).flatten(0, 1), batch[1].flatten())


def zero(stage):
    tiny = {"reduce_bucket_size": 4096, "stage3_param_persistence_threshold": 30}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **tiny},
    }


def in_a_loop(engine, name):
    net = model = Language(is_tied="tp" not in engine)
    if "tp" in engine and dist.is_initialized():
        mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        split_by_sequence(net, mesh["tp"])
        for part in (*net.blocks, net) if "fsdp2" in engine else ():
            fully_shard(part, mesh=mesh["dp"])
    elif engine == "hand":
        split_by_hand(net)
    elif engine == "fsdp1":
        policy = ModuleWrapPolicy([Block])
        model = FullyShardedDataParallel(
            net, auto_wrap_policy=policy, device_id=torch.device("cpu")
        )
    optimizer = torch.optim.SGD(model.parameters(), RATE, foreach=False)
    if is_zero := engine.startswith("zero"):
        import deepspeed

        model = deepspeed.initialize(model=net, optimizer=optimizer, config=zero(int(engine[-1])))[
            0
        ]
    given = net if engine == "zero3" else model  # either will do
    monitor = name and Monitor(
        given, measures(name, HeldOut(HELD_OUT, batch_size=8)), total_steps=STEPS
    )
    losses = []
    for _ in range(STEPS):
        losses.append((loss := loss_of(model, TRAINING)).item())
        model.backward(loss) if is_zero else loss.backward()
        model.step() if is_zero else (optimizer.step(), optimizer.zero_grad())
        if monitor:
            monitor.step({"loss": loss})
    if monitor:
        monitor.close()
    return losses


class Module(Classifier):
    def __init__(self, is_tied):
        super().__init__(functools.partial(Language, is_tied))
        self.losses = []

    def configure_model(self):
        if self.device_mesh:
            split_by_sequence(self.net, self.device_mesh["tensor_parallel"])

    def training_step(self, batch, _):
        self.losses.append((loss := loss_of(self, batch)).item())
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", loss_of(self, batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE, foreach=False)


class FSDPOnCPU(strategies.FSDPStrategy):
    """Lightning allows only a subclass without a GPU."""

    def _setup_model(self, model):
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)
        return super()._setup_model(wrapped)


class DeepSpeedOnCPU(strategies.DeepSpeedStrategy):
    """Leaves out Lightning's check for a GPU."""

    def setup_environment(self):
        import deepspeed

        self.set_world_ranks()
        deepspeed.init_distributed("gloo")
        self.parallel_devices = [torch.device("cpu", 0)] * 2


def under_lightning(engine, name):
    strategy = "auto"
    if engine.startswith("zero"):
        strategy = DeepSpeedOnCPU(config=zero(int(engine[-1])))
    elif engine == "fsdp1":
        strategy = FSDPOnCPU(auto_wrap_policy={Block})
    elif engine == "tp" and dist.is_initialized():
        strategy = strategies.ModelParallelStrategy(1, 2)
    options = {"devices": 2 if dist.is_initialized() else 1, "use_distributed_sampler": False}
    trainer = make_trainer(
        measures(name) if name else (), strategy=strategy, max_steps=STEPS, **options
    )
    loaders = DataLoader(TensorDataset(*TRAINING), 4), DataLoader(TensorDataset(*HELD_OUT), 8)
    trainer.fit(module := Module(is_tied=engine != "tp"), *loaders)
    return module.losses


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def pretrained(engine):
    """GPT-2 has tied weights and a linear layer of its own. Llama has a plan for being split."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY + 1, "hidden_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if engine == "tp":
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(intermediate_size=32, **sizes)
        )
    else:
        sizes |= {"n_positions": 8, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if not dist.is_initialized():
        return model
    dist.barrier()
    model.save_pretrained("pretrained")
    dist.barrier()
    split = transformers.distributed.DistributedConfig(tp_size=2) if engine == "tp" else None
    return type(model).from_pretrained("pretrained", distributed_config=split)


def let_accelerate_take_cpus_for_gpus():
    """It offers FSDP and tensor parallelism only on those."""
    state = accelerate.PartialState
    state._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    state.set_device = lambda self: setattr(self, "device", torch.device("cpu"))


def under_transformers(engine, name):
    options = {"deepspeed": zero(int(engine[-1]))} if engine.startswith("zero") else {}
    if engine.startswith("fsdp"):
        options = {
            "fsdp": True,
            "fsdp_config": {"version": int(engine[-1]), "sync_module_states": False},
        }
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    arguments = transformers.TrainingArguments(
        "hf",
        use_cpu=not dist.is_initialized(),
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        max_grad_norm=0,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **options,
    )
    training, held_out = (
        [{"input_ids": x, "labels": x} for x in rows] for rows, _ in (TRAINING, HELD_OUT)
    )
    callbacks = [GeometryCallback(measures(name))] if name else []
    data = {"train_dataset": 2 * STEPS * training, "eval_dataset": held_out}
    trainer = InOrder(pretrained(engine), arguments, callbacks=callbacks, **data)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


HOSTS = {"loop": in_a_loop, "lightning": under_lightning, "transformers": under_transformers}

if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    dist.init_process_group("gloo")
    ranks._GATHERED_BYTES = 20_000  # so that a rank's results take several turns
    let_accelerate_take_cpus_for_gpus()
    if any("zero" in case for case in sys.argv[1:]):
        import deepspeed.comm.torch  # noqa: F401

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # slow to compile
    warnings.simplefilter("always", MeasurementWarning)
    for case in sys.argv[1:]:
        host, engine = case.split("-", 1)
        found = [(HOSTS[host](engine, name), torch.get_rng_state()) for name in (None, case)]
        torch.save(found, f"{case}-{dist.get_rank()}.pt")
