import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cafm import UsageError
from cafm.config.config import Config
from cafm.config.syntax import SHIPPED, Binding, Key, read_bindings, read_override
from cafm.core.contracts.options import ScheduleOptions
from cafm.studies.plan import Plan, is_study
from cafm.training.experiment import assemble
from tests.helpers import experiment_for

FM, CAFM = "gin/small/fm.gin", "gin/small/cafm.gin"


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def test_includes_are_relative_to_the_file_and_shipped_files_are_found_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a" / "parts" / "seed.gin", "SEED = 7")
    top = write(tmp_path / "a" / "top.gin", "include 'gin/small/fm.gin'\ninclude 'parts/seed.gin'")
    assert experiment_for(top).run.seed == 7


def test_the_users_own_gin_folder_outranks_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / FM, f"include '{FM}'\nSEED = 7")  # extends its shipped namesake
    write(tmp_path / "gin" / "child.gin", f"include '{FM}'")
    assert experiment_for("gin/child.gin").run.seed == 7


def test_a_path_on_the_command_line_stays_text():
    values = [read_override(text).value for text in ("DATA=2024", "fm/INIT=1e3", "INIT=None", "SEED=1")]
    assert values == ["2024", "1e3", None, 1]


def test_a_syntax_error_in_an_imported_module_names_its_line(tmp_path):
    write(tmp_path / "unfinished.py", "\nclass Mine")
    with pytest.raises(UsageError, match=r"unfinished\.py:2: expected ':'"):
        experiment_for(write(tmp_path / "own.gin", f"import unfinished\ninclude '{FM}'"))


def test_a_file_saved_on_windows_reads_like_any_other(tmp_path):
    text = "# Größe\r\ninclude 'small/fm.gin'\r\nSTEPS = 1e3  \r\nMLP:\r\n\twidth = 16"
    experiment = experiment_for(write(tmp_path / "windows.gin", text, "utf-8-sig"))
    assert repr(experiment.run.steps) == "1000"
    assert experiment.models["generator"].network.input_layer.out_features == 16


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include 'own.gin'", "includes itself"),
        ("include 'small/fn.gin'", r"own.gin:2: there is no gin file.*Did you mean gin/small/fm.gin"),
        ("Execution.recompute = true", r"own.gin:2: cannot read `Execution.recompute = true`"),
        ("STEPS = [1,", "never closed"),
        ("STEPS = %STEP", "%STEP is not set. Did you mean STEPS"),
        ("STEPS = %STEPS", "defined by itself"),
        ("import no_such_module", "own.gin:2: cannot import no_such_module"),
        ("LogitNormal.mean = 1", r"own.gin:2: LogitNormal.mean has no effect.*Run.times = @Uniform\(\)"),
    ],
)
def test_mistakes_in_a_file_are_explained(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        experiment_for(write(tmp_path / "own.gin", f"include 'small/fm.gin'\n{text}\n"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("STPES=3", "STPES has no effect.*Did you mean STEPS"),
        ("MPL.width=3", "no component named MPL. Did you mean MLP"),
        ("MLP.widht=3", "no parameter widht. Did you mean width"),
        ("discriminater/Optimizer.rate=1", "Did you mean discriminator"),
        ("Optimizer.rate=1", "outranked by .*/Optimizer.rate"),
        ("generator/Centering.weight=1", "Did you mean Centering.weight"),
        ("MLP.classes=3", "the run supplies this value"),
        ("CAFM.contrastive=@Hinj()", "Did you mean Hinge"),
        ("CAFM.contrastive=@Hinge", r"written like @Name\(\), not @Hinge"),
        ("CAFM.contrastive=@Linear()", "of the kind contrastive"),
        ("CAFM.formulation=@JVP()", "without parentheses"),
        ("Run.network=@SiT()", "without parentheses"),
        ("STEPS=many", "must be a whole number, not 'many'"),
        ("PRECISION=fp16", "one of 'float64', 'float32', 'tf32', 'bf16'"),
        ("Execution.recompute=true", "True or False"),
        ("STEPS", "NAME=VALUE"),
        ("STEPS=400", "G would never be updated"),
        ("Run.schedule=@GeneratorOnly()", "never updates the discriminator"),
        ("Run.times=@AnyStep()", "pairs of times"),
        ("Sampling.sampler=@Jumps()", "samples AFM models"),
    ],
)
def test_mistakes_on_the_command_line_are_explained(override, message):
    with pytest.raises(UsageError, match=message):
        experiment_for(CAFM, override)


@pytest.mark.parametrize(
    ("file", "override", "message"),
    [
        (FM, "WARMUP=10", "WARMUP has no effect"),
        (FM, "Run.schedule=@Alternating()", "FM has none"),
        ("gin/small/afm.gin", "Run.times=@Uniform()", "needs pairs"),
        ("gin/small/afm.gin", "Jumps.steps=3", "FixedSteps.steps is 1"),
        ("gin/toy/fm.gin", "Run.network=@SiT", "needs images"),
    ],
)
def test_senseless_combinations_are_refused(file, override, message):
    with pytest.raises(UsageError, match=message):
        experiment_for(file, override)


def test_replacing_a_component_excuses_the_bindings_that_it_leaves_behind():
    assert experiment_for(FM, "Optimizer.rate=0.1").optimizers["generator"].rate == 0.1
    assert list(experiment_for([CAFM, "gin/objectives/fm.gin"]).models) == ["generator"]


def test_scopes_reach_through_macros():
    overrides = ["RATE=@Ramp()", "generator/Optimizer.rate=%RATE", "discriminator/Optimizer.rate=%RATE"]
    overrides += ["Ramp.end=0", "Ramp.length=9", "generator/Ramp.start=1", "discriminator/Ramp.start=2"]
    optimizers = experiment_for(CAFM, *overrides).optimizers
    assert (optimizers["generator"].rate(0), optimizers["discriminator"].rate(0)) == (1, 2)


@pytest.mark.parametrize(
    "path", ["/some/path", "data/{000..009}.tar", "my data/#1", "{a,b}.tar", "http://x/y?z=1"]
)
def test_paths_need_no_quotes(path):
    assert read_override(f"DATA={path}").value == path


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.tuples(inner, inner)
    )
)
def test_any_value_survives_being_written_out(value):
    config = Config()
    config.update([Binding(Key("a", "Thing", "setting"), value, "test")])
    assert [binding.value for binding in read_bindings(config.text(), "test")] == [value]


def test_the_papers_files_say_what_is_missing():
    for file, source in (("gin/jit_h16.gin", "LTH14/JiT"), ("gin/sit_xl2.gin", "willisma/SiT")):
        with pytest.raises(UsageError, match=rf"(?s)needs DATA and INIT.*cafm pack.*{source}"):
            Config.load([file]).require_complete()


PARTS = ("base.gin", "models", "objectives", "studies")
COMPLETE = sorted(
    str(p.relative_to(SHIPPED))
    for p in SHIPPED.rglob("*.gin")
    if p.relative_to(SHIPPED).parts[0] not in PARTS
)


@pytest.mark.parametrize("file", COMPLETE)
def test_every_shipped_file_builds_at_full_size(file, request):
    takes_any_shape = file.startswith(("small/table/", "small/arrays/"))  # and so cannot do without DATA
    config = Config.load([file], ["DATA=digits"] if takes_any_shape else [])
    if "%INIT" in {
        repr(binding.value) for key, binding in config.bindings.items() if key.parameter == "network"
    }:
        config = Config.load(
            [file], [f"INIT={request.getfixturevalue('tiny')('ddpm')}", "DATA=None", "Shards.size=32"]
        )
    experiments = [e for _, e in Plan(config).rehearse()] if is_study(config) else [assemble(config)]
    whole = [e for e in experiments if e.run.steps != ScheduleOptions(e.run.schedule).warmup]
    assert whole and all(e.updates is None or e.updates["generator"] for e in whole)


@pytest.mark.parametrize(
    ("file", "generator", "discriminator", "updates"),
    [("gin/sit_xl2.gin", 675_129_632, 672_438_528, 2352), ("gin/jit_h16.gin", 952_842_048, 948_578_881, 441)],
)
def test_the_papers_networks_have_the_published_sizes(file, generator, discriminator, updates):
    experiment = experiment_for(file)
    tensors = [model.state_dict().values() for model in experiment.models.values()]
    assert [sum(t.numel() for t in values if t.is_meta) for values in tensors] == [generator, discriminator]
    assert experiment.updates["generator"] == updates


@pytest.mark.parametrize("file", [file for file in COMPLETE if file.startswith("ablations")])
def test_ablations_reach_the_papers_scale_by_their_base(file):
    scratch = "from_scratch" in (SHIPPED / file).read_text()
    base = (
        ["BASE=gin/sit_b2_scratch.gin", "STEPS=100"]
        if scratch
        else ["BASE=gin/sit_xl2.gin", "INIT=weights.pt"]
    )
    plan = Plan(Config.load([file], [*base, "SiT.depth=1"]))
    for job in plan.jobs:
        job.config.update([read_override("INIT=None")])
    assert {type(e.networks[0][1]).__name__ for _, e in plan.rehearse()} == {"SiT"}
