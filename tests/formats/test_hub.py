"""Names, revisions and stable bytes: the real huggingface_hub against a local server."""

import json
import shutil
import threading
from pathlib import Path

import gguf
import huggingface_hub
import lens_cases
import lora_cases
import numpy as np
import pytest
import sae_cases
import tiny
from helpers import rewrite
from huggingface_hub import constants, hf_api
from local_hub import LocalHub
from local_ollama import pull
from transcoder_sets import write_set

import ember
from ember.formats.hub_names import parse_name
from ember.research import SAE, extract, load_lens, logit_lens, replay


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("EMBER_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def old(tiny_file):
    return tiny_file("llama").read_bytes()


@pytest.fixture(scope="module")
def new(tiny_file):
    return tiny_file("gpt2").read_bytes()


def checkpoint(name, folder):
    return {p.name: p.read_bytes() for p in tiny.write_checkpoint(name, folder / name).iterdir()}


def bytes_of(source, **options):
    return ember.load(source, **options).path.read_bytes()


def forget_all(tmp_path):
    for name in ("downloads", "cache"):
        shutil.rmtree(tmp_path / name)


def test_a_checkpoint_is_judged_by_the_config_of_the_commit_that_is_converted(hub, tmp_path):
    hub.upload("o/r", {"config.json": b'{"model_type": "mamba"}'})
    with pytest.raises(ember.EmberError, match="mamba"):
        ember.load("o/r")
    hub.upload("o/r", checkpoint("llama", tmp_path))
    assert ember.load("o/r").info.architecture == "llama"


@pytest.mark.parametrize("name", ["o/r:a-Q8_0.gguf", "o/r:q8_0"])
def test_a_name_keeps_its_bytes_when_the_publisher_uploads_again(hub, old, new, name):
    hub.upload("o/r", {"a-Q8_0.gguf": old})
    assert bytes_of(name) == old
    later = hub.upload("o/r", {"a-Q8_0.gguf": new, "b.gguf": new})
    assert bytes_of("o/r:b.gguf") == bytes_of(f"o/r@{later}:a-Q8_0.gguf") == new
    hub.requests.clear()
    assert bytes_of(name) == bytes_of("o/r:a-Q8_0.gguf") == old
    assert not hub.requests
    ember.load(name).path.unlink()
    assert bytes_of(name) == new


def test_a_revision_does_not_stand_in_for_the_main_branch(hub, old, new):
    first = hub.upload("o/r", {"a.gguf": old})
    hub.upload("o/r", {"a.gguf": old}, "refs/pr/1")
    hub.upload("o/r", {"a.gguf": new})
    assert bytes_of(f"o/r@{first}:a.gguf") == bytes_of("o/r@refs/pr/1:a.gguf") == old
    assert bytes_of("https://huggingface.co/o/r/blob/main/a.gguf") == new


def test_offline_an_earlier_download_is_named(hub, old, monkeypatch):
    first = hub.upload("o/r", {"a-Q8_0.gguf": old})
    huggingface_hub.hf_hub_download("o/r", "a-Q8_0.gguf", revision=first)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ember.EmberError, match=f"Downloaded earlier: o/r@{first}:a-Q8_0.gguf"):
        ember.load("o/r:a-Q8_0.gguf")
    assert bytes_of(f"o/r@{first}:a-Q8_0.gguf") == old


def test_the_parts_of_a_split_file_are_of_one_commit(hub, tiny_file, tmp_path):
    rewrite(tiny_file("qwen2"), tmp_path / "q.gguf", split_max_tensors=20)
    parts = {f"Q4_K_M/{path.name}": path.read_bytes() for path in tmp_path.glob("q-0*")}
    hub.upload("o/r", parts)
    huggingface_hub.hf_hub_download("o/r", min(parts))
    hub.upload("o/r", {max(parts): b"another model's"})
    assert ember.load("o/r:Q4_K_M").info.architecture == "qwen2"


# 4 MB of a type that ember lacks, and a key that takes several requests to get past.
TERNARY = {"z.weight": (np.zeros((1 << 16, 66), np.uint8), gguf.GGMLQuantizationType.TQ2_0)}
LONG_KEY = {"general.description": "x" * 300_000}


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("name", "architecture", "cause"),
    [
        ("o/r:m-TQ2_0.gguf", "llama", "'z.weight' has the unsupported type TQ2_0"),
        ("o/r:TQ2_0", "mamba", "unsupported architecture 'mamba'"),
    ],
)
def test_a_file_that_cannot_run_is_refused_from_its_header(
    hub, tiny_file, tmp_path, name, architecture, cause, ranges
):
    keys = LONG_KEY | {"general.architecture": architecture}
    data = rewrite(tiny_file(), tmp_path / "m.gguf", keys, TERNARY).read_bytes()
    hub.upload("o/r", {"m-TQ2_0.gguf": data})
    hub.honours_ranges = ranges
    with pytest.raises(ember.EmberError, match=f"^o/r:m-TQ2_0.gguf.*{cause}.*not downloaded"):
        ember.load(name)
    assert not list(tmp_path.glob("downloads/*/blobs/*"))
    assert not ranges or 300_000 < hub.n_sent < len(data) / 4


def test_no_part_is_downloaded_if_the_last_cannot_run(hub, tiny_file, tmp_path):
    rewrite(tiny_file(), tmp_path / "q.gguf", tensors=TERNARY, split_max_tensors=10)
    hub.upload("o/r", parts := {path.name: path.read_bytes() for path in tmp_path.glob("q-0*")})
    with pytest.raises(ember.EmberError, match=f"{max(parts)}.*unsupported type TQ2_0"):
        ember.load(f"o/r:{min(parts)}")
    assert not list(tmp_path.glob("downloads/*/blobs/*"))


def test_a_projector_is_judged_as_one(hub, seeing_files, tmp_path):
    model, projector = seeing_files
    other = rewrite(projector, tmp_path / "p.gguf", {"clip.projector_type": "pixtral"})
    hub.upload(
        "o/r", {"mmproj-a.gguf": projector.read_bytes(), "mmproj-b.gguf": other.read_bytes()}
    )
    with pytest.raises(ember.EmberError, match=r"projector type 'pixtral'.*not downloaded"):
        ember.load(model, mmproj="o/r:mmproj-b.gguf")
    with pytest.raises(ember.EmberError, match=r"is a projector.*not downloaded"):
        ember.load("o/r:mmproj-a.gguf")
    assert ember.load(model, mmproj="o/r:mmproj-a.gguf").encoder_sites


def test_adapters_come_from_the_hub_unless_they_cannot_be_applied(hub, model, tmp_path):
    folder = lora_cases.write_case("llama", tmp_path / "local")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    commit = hub.upload("o/peft", files)
    tuned = model.with_adapter("o/peft")
    assert tuned.adapters[0].sha256 == model.with_adapter(folder).adapters[0].sha256
    assert tuned.describe()["adapters"][0]["hub_name"] == f"o/peft@{commit}"

    config = json.loads(files["adapter_config.json"]) | {"use_dora": True}
    hub.upload("o/dora", files | {"adapter_config.json": json.dumps(config).encode()})
    with pytest.raises(ember.EmberError, match="DoRA"):
        model.with_adapter("o/dora")
    assert not list(tmp_path.glob("downloads/*dora/snapshots/*/*.safetensors"))

    paths = [tiny.FROZEN / f"adapter-{name}.gguf" for name in ("llama", "gptneox")]
    hub.upload("o/gguf", {path.name: path.read_bytes() for path in paths})
    assert model.with_adapter("o/gguf:adapter-llama.gguf").adapters
    with pytest.raises(ember.EmberError, match=r"base model of gptneox.*not downloaded"):
        model.with_adapter("o/gguf:adapter-gptneox.gguf")


def test_a_file_that_ends_in_its_header_is_reported(hub, old):
    hub.upload("o/r", {"a.gguf": old[:500]})
    with pytest.raises(ember.EmberError, match="ends inside its header"):
        ember.load("o/r:a.gguf")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("o/r@main", ("o/r", None, None)),
        ("o/r@step-3000", ("o/r", "step-3000", None)),
        ("o/r@v1.0:sub/a b.gguf", ("o/r", "v1.0", "sub/a b.gguf")),
        ("o/r:a.gguf@v1", ("o/r", "v1", "a.gguf")),
        ("o/r:a@b.gguf", ("o/r", None, "a@b.gguf")),
        ("hf.co/o/r:Q4_K_M", ("o/r", None, "Q4_K_M")),
        ("hf://o/r@v1/a.gguf", ("o/r", "v1", "a.gguf")),
        ("https://huggingface.co/o/r/", ("o/r", None, None)),
        ("https://huggingface.co/o/r/tree/v1", ("o/r", "v1", None)),
        ("https://huggingface.co/o/r?show_file_info=a.gguf", ("o/r", None, "a.gguf")),
        ("https://hf.co/o/r/resolve/main/a%20b.gguf?download=true", ("o/r", None, "a b.gguf")),
        ("huggingface.co/o/r/blob/refs%2Fpr%2F2/x/a.gguf", ("o/r", "refs/pr/2", "x/a.gguf")),
        ("models/a.gguf", None),
        ("a/b/c", None),
    ],
)
def test_the_forms_of_a_name(text, expected):
    assert parse_name(text) == expected


def test_a_quantization_picks_one_model(hub, old, new):
    names = ["m-BF16", "m-Q4_K_M", "mmproj-m-F16", "m-Q2_K", "m-UD-Q2_K"]
    hub.upload("o/r", {f"{name}.gguf": new for name in names} | {"m.f16.gguf": old})
    assert bytes_of("o/r:F16") == old
    with pytest.raises(ember.EmberError, match=r"fits no file.*m-Q4_K_M.gguf"):
        ember.load("o/r:Q4_K")
    with pytest.raises(ember.EmberError, match=r"one of m-Q2_K.gguf, m-UD-Q2_K.gguf"):
        ember.load("o/r:Q2_K")


def test_a_quantization_picks_no_draft_head(hub, old, new):
    heads = [f"{kind}-m-Q8_0" for kind in ("mtp", "eagle3", "dflash", "MTP/dspark")]
    others = [*heads, "m-mtp-F16", "m-F16.imatrix", "imatrix-F16"]
    models = {f"{name}.gguf": old for name in ("m-F16", "m-Q4_0-imatrix", "mtp-1/m-MTP-Q5_0")}
    hub.upload("o/r", {f"{name}.gguf": new for name in others} | models)
    assert bytes_of("o/r:F16") == bytes_of("o/r:Q4_0") == bytes_of("o/r:Q5_0") == old
    with pytest.raises(ember.EmberError, match="fits no file"):
        ember.load("o/r:Q8_0")
    with pytest.raises(ember.EmberError, match=r"as in o/r:m-F16\.gguf"):
        ember.load("o/r")


@pytest.mark.parametrize("config", [None, "llama"])
def test_a_bare_repository_of_gguf_files_lists_them(hub, old, config, tmp_path):
    files = {"m-Q8_0.gguf": old, "m-F16.gguf": old}
    if config:
        files["config.json"] = checkpoint(config, tmp_path)["config.json"]
    hub.upload("o/r-GGUF", files)
    with pytest.raises(ember.EmberError, match=r"It has m-F16.gguf, m-Q8_0.gguf"):
        ember.load("o/r-GGUF")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("o/gated", "gated. Accept its terms at https://huggingface.co/o/gated.*hf auth login"),
        ("o/gated:a.gguf", "gated.*HF_TOKEN"),
        ("o/none", "no such repository, or it is private.*hf auth login"),
        ("o/r@v9:a.gguf", "no branch, tag or commit v9"),
        ("o/r:b.gguf", "no such file"),
        ("o/r@", "a name on the hub is"),
        ("o/r:../a.gguf", "not a name on the hub"),
        ("https://example.org/a.gguf", "not on huggingface.co"),
        ("https://huggingface.co/datasets/o", "not the address of a model"),
    ],
)
def test_an_error_says_what_to_do(hub, old, source, cause):
    for repo in ("o/r", "o/gated"):
        hub.upload(repo, {"a.gguf": old, "config.json": b"{}", "model.safetensors": b""})
    hub.gated.add("o/gated")
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(source)


def test_every_type_of_a_checkpoint_is_of_one_commit(hub, tiny_file, tmp_path, cli):
    first = hub.upload("o/llama", checkpoint("llama", tmp_path))
    path = ember.load("o/llama").path
    later = hub.upload("o/llama", checkpoint("gpt2", tmp_path))
    assert ember.load(f"o/llama@{later}").info.architecture == "gpt2"
    assert ember.load(f"o/llama@{first}").path == path
    assert bytes_of("o/llama", type="q8_0") == tiny_file("llama", "q8_0").read_bytes()
    for command in (["info"], ["-n", 1, "-m"], ["bench-decode", "-n", 1, "-m"]):
        assert cli(*command, "o/llama", "--type", "F16", prefix=())[0] == 0
    assert (path.parent / "llama-F16.gguf").read_bytes() == tiny_file("llama", "f16").read_bytes()
    with pytest.raises(ember.EmberError, match="runs as it is stored"):
        ember.load(path, type="f32")


@pytest.mark.parametrize("converted", [False, True])
def test_a_manifest_has_the_revision_and_replay_uses_it(hub, old, new, tmp_path, converted):
    first = hub.upload("o/r", checkpoint("llama", tmp_path) | {"a.gguf": old})
    source, options = ("o/r", {"type": "f16"}) if converted else ("o/r:a.gguf", {})
    model = ember.load(source, **options)
    model.run([1, 2], record=True).manifest.save("run.json")
    expected = {"repo": "o/r", "revision": first} | (options or {"file": "a.gguf"})
    assert json.loads(Path("run.json").read_text())["model"]["hub"] == expected
    assert extract(model, ["a b"], "out").manifest["model"]["hub"] == expected

    hub.upload("o/r", checkpoint("gpt2", tmp_path) | {"a.gguf": new})
    forget_all(tmp_path)
    hub.requests.clear()
    with pytest.raises(ember.EmberError, match=f"fetch it with --model o/r@{first}"):
        replay("run.json")
    assert not hub.requests
    assert ember.load(source, **options).info.architecture == "gpt2"
    assert replay("run.json", source).ok
    assert replay("run.json").ok


def test_a_tag_on_a_checkpoint_is_its_type(hub, old, new, tmp_path):
    files = checkpoint("llama", tmp_path)
    hub.upload("o/llama", files)
    hub.upload("o/both", files | {"m-Q8_0.gguf": new})
    assert bytes_of("o/llama:Q8_0") == old
    assert ember.load("o/both", type="q8_0").info.architecture == "llama"
    assert bytes_of("o/both:Q8_0") == new
    with pytest.raises(ember.EmberError, match="disagree"):
        ember.load("o/llama:Q8_0", type="f32")
    ember.load("o/llama")
    hub.requests.clear()
    assert ember.load("o/llama:q8_0").path == ember.load("o/llama", type="q8_0").path
    assert ember.load("o/llama").path == ember.load("o/llama", type="f32").path
    assert not hub.requests


@pytest.mark.parametrize("has_note", [True, False], ids=["0.5.0", "0.4.0"])
def test_an_earlier_converters_file_serves_only_its_own_replays(hub, old, tmp_path, has_note):
    first = hub.upload("o/llama", checkpoint("llama", tmp_path))
    (home := tmp_path / "cache/o/llama").mkdir(parents=True)
    (source := tmp_path / "m.gguf").write_bytes(old)
    stale = rewrite(source, home / "llama-Q8_0.gguf", {"llama.rope.freq_base": 5.0})
    if has_note:
        origin = {"repo": "o/llama", "revision": first, "type": "q8_0"}
        note = {"hub": origin, "sha256": ember.load(stale).sha256}
        (home / "llama-Q8_0.gguf.json").write_text(json.dumps(note))
        hub.upload("o/llama", checkpoint("gpt2", tmp_path))  # The name keeps its commit.
    ember.load(stale).run([1, 2], record=True).manifest.save("run.json")
    assert bytes_of("o/llama", type="q8_0") == old
    assert replay("run.json").ok
    assert replay("run.json", "o/llama").ok


def test_a_conversion_of_unknown_origin_claims_no_revision(hub, new, tmp_path):
    hub.upload("o/r", checkpoint("llama", tmp_path))
    ember.load("o/r").path.write_bytes(new)
    assert "hub" not in ember.load("o/r").run([1], record=True).manifest.data["model"]


@pytest.mark.parametrize(
    ("repo", "folder"),
    [
        ("", "standard"),
        ("sparsify", "layers.1.mlp"),
        ("gemma-scope-2", "attn_out/layer_2"),
        ("gemma-scope-2b-pt-transcoders", "layer_1/width_16k/average_l0_2"),
    ],
)
def test_an_sae_is_fetched_alone_and_once(hub, repo, folder):
    root, name = sae_cases.FOLDER / repo, f"o/{repo or 'saes'}"
    paths = (path for path in root.rglob("*") if path.is_file())
    commit = hub.upload(name, {str(path.relative_to(root)): path.read_bytes() for path in paths})
    sae = SAE.load(f"{name}:{folder}")
    assert sae.sha256 == SAE.load(root / folder).sha256
    assert sae.describe()["hub_name"] == f"{name}@{commit}:{folder}/{sae.path.name}"
    fetched = {path.partition(f"{commit}/")[2] for path in hub.requests if "/resolve/" in path}
    assert fetched == {f"{folder}/{file.name}" for file in sae.files}
    hub.requests.clear()
    assert SAE.load(f"{name}:{folder}").path == sae.path
    assert not hub.requests
    with pytest.raises(ember.EmberError, match="Name the SAE's own folder"):
        SAE.load(name)


@pytest.mark.parametrize(
    ("release", "own", "repo", "inside", "frozen", "page"),
    [
        (
            "gpt2-small-resid-post-v5-32k",
            "blocks.8.hook_resid_post",
            "jbloom/GPT2-Small-OAI-v5-32k-resid-post-SAEs",
            "v5_32k_layer_8.pt",
            "../saes/layer_norm",
            "gpt2-small/8-res_post_32k-oai",
        ),
        (
            "llama_scope_lxm_8x",
            "l0m_8x",
            "fnlp/Llama3_1-8B-Base-LXM-8x",
            "Llama3_1-8B-Base-L0M-8x",
            "L0M",
            "llama3.1-8b/0-llamascope-mlp-32k",
        ),
        (
            "llama_scope_r1_distill",
            "l0r_800m_slimpajama",
            "fnlp/Llama-Scope-R1-Distill",
            "800M-Slimpajama-0-OpenR1-Math-220k/L0R",
            "L0R-distill",
            "deepseek-r1-distill-llama-8b/0-llamascope-slimpj-res-32k",
        ),
        (
            "gpt-oss-20b-andyrdt",
            "resid_post_layer_3_trainer_0",
            "andyrdt/saes-gpt-oss-20b",
            "resid_post_layer_3/trainer_0",
            "BatchTopKSAE",
            "gpt-oss-20b/3-resid-post-aa",
        ),
    ],
)
def test_an_sae_by_saelens_names(hub, release, own, repo, inside, frozen, page):
    local = SAE.load(sae_cases.LAYOUTS / frozen)
    shutil.copytree(sae_cases.LAYOUTS / frozen, Path("up", inside))
    upload_set(hub, repo, Path("up"))
    upload_set(hub, fork := f"other/{repo.partition('/')[2]}", Path("up"))
    for source in ([release, own], [f"{release}:{own}"], [repo, inside], [f"{repo}:{inside}"]):
        sae = SAE.load(*source)
        assert sae.sha256 == local.sha256
        assert sae.neuronpedia_url(7) == f"https://www.neuronpedia.org/{page}/7"
    assert SAE.load(fork, inside).neuronpedia_url(7) is None
    with pytest.raises(ember.EmberError, match="Of pickles, ember reads only"):
        SAE.load(repo, "other.pt")


def test_one_layer_of_qwen_scope_is_fetched(hub):
    data = (sae_cases.LAYOUTS / sae_cases.QWEN_SCOPE).read_bytes()
    files = {"layer1.sae.pt": data, "layer11.sae.pt": data, "config.json": b'{"k": 3}'}
    hub.upload("Qwen/SAE-Res-Qwen3-8B-Base-W64K-L0_50", files)
    sae = SAE.load("qwen-scope-3-8b-base-w64k-l50", "layer1")
    assert (sae.site, sae.coder.k, sae.neuronpedia_id) == ("1:after_layer", 3, None)
    assert not any("layer11" in path for path in hub.requests)


def upload_set(hub, repo, folder, branch="main"):
    files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    return hub.upload(repo, files, branch)


@pytest.mark.parametrize(
    ("layout", "cross_layer", "inside"),
    [
        ("circuit-tracer", False, "set/config.yaml"),
        ("circuit-tracer", True, "set"),
        ("gemma-scope-2", False, "set/layer_*_width_16k_l0_small"),
        ("gemma-scope-2", True, "set"),
    ],
)
def test_a_set_of_transcoders_is_fetched_and_nothing_else(hub, layout, cross_layer, inside):
    write_set("up/set", 2, 8, 3, cross_layer, layout=layout)
    expected = [sae.sha256 for sae in SAE.load("up/set")]
    write_set("up/set/layer_0_other", 2, 8, 3)
    upload_set(hub, "o/set", Path("up"))
    assert [sae.sha256 for sae in SAE.load(f"o/set:{inside}")] == expected
    assert not any("other" in path for path in hub.requests)


def test_a_set_may_list_files_of_another_repository(hub):
    write_set("weights", 2, 8, 3, hooks=None)
    hub.upload("o/weights", {"README.md": b""})
    commit = upload_set(hub, "o/weights", Path("weights"), "new")
    listed = (f"- hf://o/weights/layer_{n}.safetensors?revision=new\n" for n in range(2))
    hooks = "feature_input_hook: hook_resid_mid\nfeature_output_hook: hook_mlp_out\n"
    hub.upload("o/set", {"config.yaml": f"{hooks}transcoders:\n{''.join(listed)}".encode()})
    described = SAE.load("o/set")[1].describe()
    assert described["hub_name"] == f"o/weights@{commit}:layer_1.safetensors"
    assert described["site"] == "1:mid_layer"


def test_a_tuned_lens_is_fetched_from_a_space_once(hub):
    space, folder = "spaces/AlignmentResearch/tuned-lens", lens_cases.FOLDER / "tuned"
    files = {f"lens/{x}/{path.name}": path.read_bytes() for path in folder.iterdir() for x in "ab"}
    commit = hub.upload(space, files)
    lens = load_lens(f"{space}:lens/a")
    assert lens.sha256 == load_lens(folder).sha256
    fetched = {path.partition("/lens/")[2] for path in hub.requests if "/resolve/" in path}
    assert fetched == {"a/params.pt", "a/config.json"}
    with pytest.raises(ember.EmberError, match=r"Name one of a/params\.pt, b/params\.pt"):
        load_lens(f"{space}:lens")

    hub.requests.clear()
    names = "AlignmentResearch/tuned-lens:lens/a", f"hf://{space}/lens/a/config.json"
    for name in (*names, f"https://huggingface.co/{space}/tree/main/lens/a"):
        assert load_lens(name).path == lens.path
    model = ember.load(lens_cases.write_checkpoint(Path("tiny-gpt2")))
    logit_lens(model, [1, 2], lens=lens).save("read.json")
    recorded = json.loads(Path("read.json").read_text())["settings"]["lens"]
    assert recorded["hub_name"] == f"{space}@{commit}:lens/a/params.pt"
    shutil.rmtree("cache/.places")
    assert replay("read.json", model).ok
    assert not hub.requests


def test_a_jacobian_lens_is_fetched_by_its_file_or_its_folder(hub):
    data = (lens_cases.FOLDER / "jacobian.pt").read_bytes()
    hub.upload("o/lenses", {"a/jlens/a_jacobian_lens.pt": data, "ab/b.pt": b"", "a/notes.md": b""})
    by_folder = load_lens("o/lenses:a")
    assert (by_folder.kind, by_folder.path.read_bytes()) == ("jacobian", data)
    hub.requests.clear()
    assert load_lens("o/lenses:a/jlens/a_jacobian_lens.pt").path == by_folder.path
    assert not hub.requests
    with pytest.raises(ember.EmberError, match=r"holds no lens"):
        load_lens("o/lenses:c")


def test_a_name_that_ollama_has_too(hub, old, new, tiny_file, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "store"))
    hub.upload("o/r", {"m-Q8_0.gguf": old, "m-Q4_0.gguf": old})
    assert bytes_of("o/r:Q4_0") == old
    hub.upload("o/both", {"m-Q8_0.gguf": old, "model.safetensors": b""})
    for name in ("o/r/q4_0", "o/r/q8_0", "o/r/7b-q8_0", "me/own/latest", "me/late/v1"):
        pull(store, f"registry.ollama.ai/{name}", model=tiny_file("gpt2"))
    for name in ("r/Q8_0", "r/Q4_0", "r/latest", "both/latest"):
        pull(store, f"hf.co/o/{name}", model=tiny_file("gpt2"))

    hub.requests.clear()
    assert bytes_of("o/r:Q4_0") == bytes_of("hf.co/o/r:Q4_0") == old  # They keep their meaning.
    for name in ("o/r:7b-q8_0", "me/own:latest", "hf.co/o/r:Q8_0", "ollama://o/r:Q4_0"):
        assert bytes_of(name) == new
    for name, cause in {
        "o/r:Q8_0": r"ollama://o/r:Q8_0 or https://.*/o/r:Q8_0",
        "me/own": "write ollama://me/own:latest",
        "me/late:v2": r"It has me/late:v1",
    }.items():
        with pytest.raises(ember.EmberError, match=cause):
            ember.load(name)
    assert not hub.requests  # A name of Ollama's may be private.

    assert bytes_of("hf.co/o/r") == new
    with pytest.raises(ember.EmberError, match=r"and a checkpoint on huggingface\.co: write"):
        ember.load("hf.co/o/both")
    with pytest.raises(ember.EmberError, match=r"no such repository.*has pulled me/late:v1"):
        ember.load("me/late")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert bytes_of("hf.co/o/r") == new
    with pytest.raises(ember.EmberError, match=r"gives no answer: write ollama://hf\.co/o/both"):
        ember.load("hf.co/o/both")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert bytes_of("https://huggingface.co/o/r:Q8_0") == old
