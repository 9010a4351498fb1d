"""Other programs' logs, through the commands that read them."""

import json
import math
import random
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

from geomcallbacks import replay
from geomcallbacks.cli import main
from geomcallbacks.logs import ReadOptions, read_run

STEPS = list(range(0, 12_000, 1000))
RANK = [20, 12, 5, 3, 3, 8, 12, 14, 15, 15, 15, 15]
ACCURACY = [0.01, 0.02, 0.01, 0.02, 0.03, 0.12, 0.31, 0.72, 0.91, 0.95, 0.97, 0.98]
ACQUIRED = [("val", "acquired", 7000)]


def table(header, row, end="\n", keep=slice(None)):
    rows = [
        row.format(s=s, r=r, a=a, p=round(100 * a), e=s // 1000)
        for s, r, a in zip(STEPS, RANK, ACCURACY, strict=True)
    ]
    return end.join([*filter(None, [header]), *rows[keep], ""])


def written(text, name="log.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


@pytest.fixture
def run(capsys):
    def replayed(path, *arguments, kinds=("acquired",)):
        status, (out, err) = main(["replay", path, "--json", *arguments]), capsys.readouterr()
        assert status == 0, err
        events = json.loads(out)["events"]
        return [(e["group"], e["kind"], e["step"]) for e in events if e["kind"] in kinds], err

    return replayed


CLEAN = table("step,val_acc,lr", "{s},{a},0.1")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN, "the behavior from 'val_acc'"),
        (CLEAN.replace("\n", "\r"), "the steps from 'step'"),
        (CLEAN.replace(",", "\t"), "tabs"),
        (CLEAN.replace(",", ";").replace(".", ","), "decimal commas"),
        ("Run of 3 May, step size 0.1\n\n" + CLEAN + ",,\n", ""),
        ("sep=;\n" + CLEAN.replace(",", ";"), "semicolons"),
        (CLEAN.replace("\n5000", "\nstep,val_acc,lr\n5000"), ""),
        (CLEAN.replace("0.1\n", "n/a\n", 1).replace("0.1\n", "warm-up\n", 1), ""),
        (CLEAN + "12000,0.", "cut short"),
        (table("step,val_acc", '"{s:,}",{a}'), ""),
        (table("step,val_acc", "{s},{p}%"), "percentages"),
        (table("step,val_acc", "{s},{p}"), "percentages"),
        (table("step,val_acc", "{s},{a}", keep=slice(None, None, -1)), "sorted by step"),
        (table("step,train_acc,val_acc,val_acc_top5,grad_accum", "{s},1,{a},1,4"), "'val_acc'"),
        (table("step,val_acc_step,val_acc_epoch", "{s},1,{a}"), "'val_acc_epoch'"),
        (table("Step,a b - eval/acc,a b - eval/acc__MAX,a b - _step", "{s},{a},1,{e}"), "eval/acc"),
    ],
)
def test_a_table_as_it_is_saved_reads_like_a_clean_one(text, said, run):
    events, remarks = run(written(text))
    assert events == ACQUIRED
    assert said in remarks


@pytest.mark.parametrize(
    ("header", "row", "behavior"),
    [
        ("epoch,train_loss,eval_loss,eval_top1,eval_top5", "{e},2,2,{p},99", "eval_top1"),
        ("epoch,accuracy,loss,val_accuracy,val_loss", "{e},1,2,{a},2", "val_accuracy"),
        (
            "   epoch,  train/loss,  metrics/accuracy_top1,  metrics/accuracy_top5,  val/loss",
            "   {e},  2,  {a},  1,  nan",
            "metrics/accuracy_top1",
        ),
    ],
)
def test_timm_keras_and_ultralytics(header, row, behavior, run):
    events, remarks = run(written(table(header, row)))
    assert events == [("val", "acquired", 7)]
    assert f"the steps from 'epoch', the behavior from {behavior!r}" in remarks


def test_timms_first_epochs_are_percentages_though_they_are_below_one(run):
    text = "epoch,eval_top1,eval_top5\n0,0.6,0.7\n1,0.7,0.8\n2,0.8,0.9\n3,0.9,1.0\n"
    assert run(written(text))[0] == []


@pytest.mark.parametrize("target", ["90", "0.9"])
def test_a_target_for_percentages_may_be_either(target, run):
    path = written(table("step,val_acc", "{s},{p}"))
    assert run(path, "--target", target)[0] == [("val", "acquired", 8000)]


def test_a_resume_drops_the_abandoned_timeline_of_every_column(run):
    first = table("step,val_acc,train_loss", "{s},{a},1")
    events, remarks = run(written(first + "4500,,1\n"))
    assert events == []
    assert "goes back from 11000 to 4500 at line 14" in remarks
    history = read_run(written(first + "4000,0.04,1\n5000,0.05,1\n"), ReadOptions()).history
    assert history.series("val_acc") == (STEPS[:6], [*ACCURACY[:4], 0.04, 0.05])


def test_appended_runs_are_told_apart(run, capsys):
    path = written(CLEAN + table("", "{s},0.1,0.1", keep=slice(5)))
    assert main(["replay", path]) == 2
    assert "start again at line 14. Choose one with --run: '1', '2'" in capsys.readouterr().err
    assert [run(path, "--run", name)[0] for name in "12"] == [ACQUIRED, []]


@pytest.mark.parametrize(
    "text",
    [
        table("model,task,step,acc", "m,sums,{s},{a}\nm,products,{s},0.01"),
        table("task,step,acc", "sums,{s},{a}") + table("", "products,{s},0.01"),
    ],
)
def test_several_rows_a_step_are_grouped(text, run):
    events, remarks = run(written(text))
    assert events == [("sums", "acquired", 7000)]
    assert "grouped by 'task'" in remarks


def test_groups_of_the_users_choice(run):
    path = written(table("shots,step,acc", "4,{s},{a}\n0,{s},0.01"))
    assert run(path, "--group-by", "shots")[0] == [("4", "acquired", 7000)]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (table("shots,step,acc", "4,{s},{a}\n0,{s},0.5"), [], "at the steps 0, 1000, 2000"),
        (table("step,grad_accum", "{s},4"), [], "No column of log.csv looks like"),
        (table("step,val_acc,eval_acc", "{s},{a},{a}"), [], "val_acc, eval_acc. Choose"),
        (table("step,bleu", "{s},{p}"), ["--behavior", "bleu"], "reaches 98, so it is no share"),
        (table("epoch,val_acc", "{e}.5,{a}"), [], "has 0.5 in the column 'epoch'"),
        (CLEAN.replace("0.72", "72%").replace("0.91", "91"), [], "Only some values"),
        (CLEAN.replace("0.72", "tensor(0.72)"), [], "Line 9 of log.csv has 'tensor(0.72)'"),
        ("step,acc\n0,0\n1e300,1\n", [], "has 1e+300 in the column 'step'"),
        ("PK\x03\x04", [], "is a workbook"),
        ("version https://git-lfs.github.com/spec/v1\n", [], "git lfs pull"),
        ("epoch,step,acc\n0,0,0\n0,9,0\n1,0,0\n1,9,0\n", [], "while the epoch goes on"),
        ("step,acc,acc\n0,0,0\n", [], "names 'acc' twice"),
        ('step,acc\n"1,000",1\n', [], "has '1,000' in the column 'step'"),
    ],
)
def test_what_is_ambiguous_is_named(text, arguments, message, capsys):
    assert main(["replay", written(text), *arguments]) == 2
    assert message in capsys.readouterr().err


def records():
    return [{"step": s, "eval_accuracy": a} for s, a in zip(STEPS, ACCURACY, strict=True)]


def test_the_latest_trainer_state_gives_the_horizon(run):
    for count in (2, 10):
        state = {"max_steps": 20_000, "log_history": [{"step": 1, "loss": 2}, *records()[1:count]]}
        written(json.dumps(state, indent=2), f"out/checkpoint-{count}/trainer_state.json")
    events, remarks = run("out")
    assert events == ACQUIRED
    assert "The horizon is its max_steps, 20000" in remarks


def test_json_lines_with_nesting_a_header_and_a_line_cut_short(run):
    rows = [{"step": r["step"], "val": {"acc": r["eval_accuracy"]}} for r in records()]
    lines = map(json.dumps, [{"config": {"lr": 0.1}}, *rows])
    assert run(written("\n".join([*lines, '{"step": 12']), "log.jsonl"))[0] == ACQUIRED


def test_tensorflows_scalars_and_a_resume_in_a_second_file(run):
    about = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="scalars"))
    for number, points in enumerate((zip(STEPS, [0.9] * 12, strict=True), [(1000, 0.1)])):
        writer = EventFileWriter("board", filename_suffix=f".{number}")
        for index, (step, value) in enumerate(points):
            tensor, metadata = make_tensor_proto(np.float32(value)), None if index else about
            values = [Summary.Value(tag="epoch_accuracy", tensor=tensor, metadata=metadata)]
            writer.add_event(Event(step=step, summary=Summary(value=values)))
        writer.close()
        # The tenth file of a process, in the same second as its ninth, sorts before it by name.
        [file] = Path("board").glob(f"events.*.{number}")
        file.rename(f"board/events.out.tfevents.1700000000.host.1.{9 + number}")
    history = read_run("board", ReadOptions()).history
    assert history.series("epoch_accuracy") == ([0, 1000], pytest.approx([0.9, 0.1]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_row_for_every_step_tells_the_story_of_a_sparse_log(seed, run):
    steps, rng = np.arange(50_000), np.random.default_rng(seed)
    dip = np.exp(-np.square(np.log((steps + 1) / 4000)))
    rank = (20 - 16 * dip) * (1 + 0.02 * rng.normal(size=len(steps)))
    accuracy = 0.9 / (1 + np.exp((30_000 - steps) / 2000)) + rng.uniform(0, 0.05, len(steps))
    rows = (f"{s},{r:.4f},{a:.4f}" for s, r, a in zip(steps, rank, accuracy, strict=True))
    path, kinds = (
        written("\n".join(["step,rankme,acc", *rows])),
        ("collapse", "recovery", "acquired"),
    )
    found, remarks = run(path, "--horizon", "50000", kinds=(*kinds, "relapse"))
    sparse = replay(steps[::250].tolist(), rank[::250], accuracy[::250], horizon=50_000).events
    expected = [(e.kind, e.step) for e in sparse if e.kind in (*kinds, "relapse")]
    assert [kind for _, kind, _ in found] == [kind for kind, _ in expected] == list(kinds)
    assert all(math.isclose(a[2], b[1], abs_tol=500) for a, b in zip(found, expected, strict=True))
    assert "50,000 values of 'rankme' are thinned" in remarks


def test_report_and_backtest_read_them_too(capsys):
    written(table("epoch,eval_top1,eval_top5", "{e},{p},99"), "sweep/a/summary.csv")
    written(table("epoch,eval_top1,eval_top5", "{e},{e},99"), "sweep/b/summary.csv")
    assert main(["backtest", "sweep"]) == main(["report", "sweep"]) == 0
    assert "Tasks: 2, of which 1 reached the target of 0.5" in capsys.readouterr().out
    assert "“a” did best: eval_top1 0.98 against 0.11" in Path("comparison.html").read_text("utf-8")


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("geomcallbacks.cli.replay.replay", lambda *_, **__: int("bug"))
    with pytest.raises(ValueError, match="invalid literal"):
        main(["replay", written(CLEAN)])


@pytest.mark.parametrize(("cut", "steps"), [(0, 9), (1, 9), (2, 8), (4, 8), (5, 8)])
def test_a_cut_inside_the_last_cell(cut, steps):
    text = "step,val_acc\n" + "".join(f"{n},{0.1 + 0.0301 * n:.4f}\n" for n in range(9))
    Path("metrics.csv").write_text(text[: len(text) - cut])
    assert read_run("metrics.csv", ReadOptions()).history.series("val_acc")[0] == list(range(steps))


def read(path, **options):
    return read_run(path, ReadOptions(**options))


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def test_mmengines_validation_counts_epochs_and_its_training_accuracy_is_passed_over():
    records = []
    for epoch, score in enumerate(ACCURACY, 1):
        training = {"lr": 0.1, "loss": 1 / epoch, "acc_pose": 0.9, "epoch": epoch}
        records += [training | {"iter": n, "step": n} for n in (50 * epoch - 25, 50 * epoch)]
        records += [{"coco/AP": score, "coco/AP .5": 1, "coco/AR": 1, "step": epoch}]
    written(json_lines(records), "work/1/vis_data/scalars.json")
    found = read("work")
    assert found.roles["behavior"] == "coco/AP"
    assert found.history.series("coco/AP") == ([*range(1, 13)], ACCURACY)
    assert found.history.series("loss")[0] == [*range(1, 13)]


def test_mmcvs_modes_are_told_apart_though_its_steps_start_anew_in_each_epoch():
    records = [{"env_info": "text"}]
    for epoch, score in enumerate(ACCURACY, 1):
        records += [{"mode": "train", "epoch": epoch, "iter": n, "top1_acc": 1} for n in (10, 20)]
        records += [{"mode": "val", "epoch": epoch, "iter": 30, "top1_acc": score}]
    found = read(written(json_lines(records), "a.log.json"))
    assert found.history.series(found.roles["behavior"]) == ([*range(1, 13)], ACCURACY)


def test_only_cocos_list_stands_for_its_first_element():
    rows = (
        {"test_coco_eval_bbox": [a, 1], "acc": [0, a], "epoch": e} for e, a in enumerate(ACCURACY)
    )
    history = read(written(json_lines(rows), "log.txt")).history
    assert history.series("test_coco_eval_bbox")[1] == history.series("acc[1]")[1] == ACCURACY
    assert "acc" not in history


@pytest.mark.parametrize(
    ("line", "name", "horizon"),
    [
        ("step:{s}/20000 val_acc:{a} time:5ms\nstep:{s}/20000 time:7ms", "val_acc", 20000),
        ("Epoch {s}, loss 3.2 2027-01-02\n\tValidating\n\tval_acc:{a}", "val_acc", None),
        ("Epoch(val) [{s}][6/6]  coco/AP: {a}  coco/AP .5: 0.9  eta: 2:04:34", "coco/AP", None),
        ("Epoch {s}: 100% val_acc={a}", "val_acc", None),
        ("step {s}: train loss 4.1, val acc {a}", "val acc", None),
        ("[2027-01-02 10:00:01] INFO step={s:,}, val/acc={p}%, lr=1e-3", "val/acc", None),
        (
            " iteration {s:8}/   20000 | lm loss: 7.1E+00 | val accuracy: {a} |",
            "val accuracy",
            20000,
        ),
        ("\x1b[32m{{'eval_accuracy': '{a}', 'step': {s}}}\x1b[0m", "eval_accuracy", None),
        ("Epoch {s}/20000\n9/9 [===] - 1s 2ms/step - loss: 1.0 - val_acc: {a}", "val_acc", 20000),
    ],
)
def test_printed_values_among_other_output(line, name, horizon):
    code = "def f(x, step, y):\n    step = 5\n    val_acc = 1\n"
    torn = line.format(s=12_000, a=0.1, p=1).splitlines()[-1]
    found = read(written(code + table("", line) + torn * ("\n" not in line), "out.log"))
    assert (found.roles["behavior"], found.horizon) == (name, horizon)
    assert found.history.series(name) == (STEPS, pytest.approx(ACCURACY))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_folder_that_mlflow_has_written(monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient(Path("mlruns").absolute().as_uri())
    run_id = client.create_run(client.create_experiment("a")).info.run_id
    for step, score in zip(STEPS, ACCURACY, strict=True):
        client.log_metric(run_id, "val/acc", score, step=step)
        client.log_metric(run_id, "train/acc", 1, step=step)
    assert read("mlruns").history.series("val/acc") == (STEPS, ACCURACY)
    [file] = Path("mlruns").rglob("val/acc")
    file.write_text(file.read_text()[:-3])
    assert read(str(file)).history.series("acc") == (STEPS[:-1], ACCURACY[:-1])


def test_dvclives_files_are_one_run(run):
    written(
        table("timestamp\tstep\tacc", "17000000{e:05}\t{s}\t{a}"), "live/plots/metrics/eval/acc.tsv"
    )
    written(
        table("timestamp\tstep\tacc", "17000000{e:05}\t{s}\t1"), "live/plots/metrics/train/acc.tsv"
    )
    assert run("live")[0] == ACQUIRED


def test_shuffled_rows_of_several_groups():
    header, *rows = table("name,step,acc", "a,{s},{a}\nb,{s},0.1").splitlines()
    random.Random(0).shuffle(rows)
    history = read(written("\n".join([header, *rows, ""]))).history
    assert history.series("acc/a") == (STEPS, ACCURACY)


def test_a_resume_in_one_group_leaves_the_others_alone():
    text = table("name,step,acc", "a,{s},{a}") + table("", "b,{s},0.1") + "b,3000,0.2\n"
    history = read(written(text), groups=["name"]).history
    assert history.series("acc/a") == (STEPS, ACCURACY)
    assert history.series("acc/b") == (STEPS[:4], [0.1, 0.1, 0.1, 0.2])


def test_a_groups_name_is_the_same_however_its_accents_are_stored():
    text = table("name,step,acc", "é,{s},{a}\nb,{s},0").replace(
        "é", unicodedata.normalize("NFD", "é"), 5
    )
    assert read(written(text)).history.series("acc/é") == (STEPS, ACCURACY)


@pytest.mark.parametrize(("cell", "horizon"), [("20000", 20_000), ("{s}", None), ("5000", None)])
def test_a_column_states_the_horizon_unless_it_is_a_running_total(cell, horizon):
    assert read(written(table("step,acc,total_steps", "{s},{a}," + cell))).horizon == horizon


def test_rows_without_steps_are_counted_on_request():
    for path in (
        written(table("acc,loss", "{a},1")),
        written(json.dumps({"acc": ACCURACY}), "h.json"),
    ):
        assert read(path, step="row").history.series("acc") == ([*range(1, 13)], ACCURACY)


def test_a_long_log_takes_a_few_bytes_a_cell():
    path = written("step,acc,lr\n" + "".join(f"{n},0.{n},0.1\n" for n in range(30_000)))
    tracemalloc.start()
    read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 90_000 * 40
