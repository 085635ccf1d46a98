"""Downloads, uploads and experiment loggers in a dry run, against a mock Hub on loopback."""

import pytest

DOWNLOAD = """
    from huggingface_hub import hf_hub_download
    path = hf_hub_download("org/model", "config.json")
    print(open(path).read())
"""


@pytest.fixture
def hub(hub, memfit, tmp_path, monkeypatch):
    """With `run`, to start a dry run that uses it."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("WANDB_MODE", "online")
    (hub.root / "org/model").mkdir(parents=True)
    (hub.root / "org/model/config.json").write_text("genuine")
    hub.run = lambda source, *flags: memfit("dry-run", "--gpu", "t4", *flags, "--", *memfit.script(source))
    return hub


def test_a_download_needs_the_network_once_and_junk_never_replaces_it(hub):
    closed = hub.run(DOWNLOAD)
    assert closed.returncode == 1
    assert 0 < closed.stderr.find("--no-weights") < closed.stderr.find("--allow-network")
    assert not hub.methods

    assert hub.run(DOWNLOAD, "--allow-network").stdout == "genuine\n"
    assert hub.run(DOWNLOAD + "    open(path, 'w').write('junk')", "--allow-network").returncode == 0

    hub.methods.clear()
    cached = hub.run(DOWNLOAD)
    assert cached.stdout == "genuine\n", cached.stderr
    assert not hub.methods


def test_only_new_finished_files_reach_the_torch_cache(hub, tmp_path):
    cache = tmp_path / "torch" / "hub" / "checkpoints"
    cache.mkdir(parents=True)
    for name in ("replaced.pth", "deleted.pth"):
        (cache / name).write_text("real")
    script = """
        import os, urllib.request
        os.chdir(os.environ["TORCH_HOME"] + "/hub/checkpoints")
        for name in ("new.pth", "replaced.pth", "cut.pth.partial", "../../outside"):
            address = os.environ["HF_ENDPOINT"] + "/org/model/resolve/main/config.json"
            urllib.request.urlretrieve(address, name)
        os.remove("deleted.pth")
    """
    assert hub.run(script, "--allow-network").returncode == 0
    kept = {path.name: path.read_text() for path in (tmp_path / "torch").rglob("*") if path.is_file()}
    assert kept == {"new.pth": "genuine", "replaced.pth": "real", "deleted.pth": "real"}


@pytest.mark.parametrize("ending", ["time.sleep(60)", "raise TimeoutError"])
def test_a_download_that_was_cut_off_stays_out_of_the_torch_cache(hub, tmp_path, ending):
    script = f"""
        import os, time, urllib.request
        os.makedirs(folder := os.environ["TORCH_HOME"] + "/hub/checkpoints")
        address = os.environ["HF_ENDPOINT"] + "/org/model/resolve/main/config.json"
        urllib.request.urlretrieve(address, folder + "/whole.pth")
        with open(folder + "/cut.pth", "wb", buffering=0) as file:
            file.write(urllib.request.urlopen(address).read(3))
            {ending}
    """
    assert hub.run(script, "--allow-network", "--timeout", 5).returncode != 0
    assert [path.name for path in (tmp_path / "torch").rglob("*.pth")] == ["whole.pth"]


def test_what_torch_hub_has_fetched_is_kept_though_the_job_fails(hub, tmp_path):
    script = """
        import os, torch
        address = os.environ["HF_ENDPOINT"] + "/org/model/resolve/main/config.json"
        torch.hub.load_state_dict_from_url(address, file_name="weights.pth")
    """
    assert hub.run(script, "--allow-network").returncode == 1
    assert (tmp_path / "torch/hub/checkpoints/weights.pth").read_text() == "genuine"


def test_uploads_stay_blocked_and_loggers_off_with_the_network_open(hub):
    script = """
        import os, subprocess
        import huggingface_hub as hub

        assert os.environ["WANDB_MODE"] == "disabled"
        assert os.environ["MLFLOW_TRACKING_URI"].startswith("file:")
        assert hub.create_repo("org/model", exist_ok=True).repo_id == "org/model"
        assert hub.upload_file(path_or_fileobj=b"junk", path_in_repo="w", repo_id="org/model").commit_url
        hub.HfApi().upload_folder(folder_path=".", repo_id="org/model", run_as_future=True).result()
        commit = os.environ["HF_ENDPOINT"] + "/api/models/org/model/commit/main"
        for change in (lambda: hub.delete_repo("org/model"), lambda: hub.utils.get_session().post(commit)):
            try:
                change()
            except RuntimeError as error:
                print(error)
        push = f"git init -q repo && git -C repo push {os.environ['HF_ENDPOINT']}/org/model :main"
        assert subprocess.run(push, shell=True).returncode != 0
    """
    result = hub.run(script, "--allow-network")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("blocked in a dry run") == 2
    assert "skipped" in result.stderr
    assert not hub.methods
