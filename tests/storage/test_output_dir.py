"""The final save, two runs in one folder, and what killed processes leave."""

import errno
import os
import resource
import shutil
import signal
import time

import pytest
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

from paddlenlp_asp import ASPCallback, ASPError
from paddlenlp_asp.storage.output_folder import new_folder
from tests.parallel import job
from tests.parallel.checks import TENSOR
from tests.ranks import RankError, on_ranks
from tests.storage.kills import FINAL_MODES, PICKLE, kill_final_saves, model_in, save_until_killed
from tests.support import llama, trainer_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", range(len(FINAL_MODES)))
def test_a_killed_final_save_leaves_one_complete_model(mode, tmp_path):
    assert len(kill_final_saves(mode, range(4), tmp_path)) == 4


def save_on_a_full_disk(folder, flags):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
    try:
        save_until_killed(folder, flags, ["new", "words"])
    except OSError as error:
        return str(error)


@pytest.mark.parametrize(("count", "flags"), [(1, {}), (1, PICKLE), (2, TENSOR)])
def test_a_full_disk_spares_the_old_model(count, flags, tmp_path):
    on_ranks(count, save_until_killed, tmp_path, flags, ["old"])
    old, names = model_in(tmp_path), sorted(os.listdir(tmp_path))
    assert all("File too large" in error for error in on_ranks(count, save_on_a_full_disk, tmp_path, flags))
    assert (model_in(tmp_path), sorted(os.listdir(tmp_path))) == (old, names)


def test_a_disk_without_links_gets_the_model_file_by_file(tmp_path, monkeypatch, log):
    def unsupported(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    trainer_for(llama(1), tmp_path / "wanted", [ASPCallback]).save_model()
    trainer_for(llama(0), tmp_path / "run", [ASPCallback]).save_model()
    monkeypatch.setattr(os, "link", unsupported)
    trainer_for(llama(1), tmp_path / "run", [ASPCallback]).save_model()
    assert model_in(tmp_path / "run") == model_in(tmp_path / "wanted")
    assert "file by file" in log.text


def test_what_a_subclass_writes_elsewhere_is_kept(tmp_path):
    class Exporting(Trainer):
        def save_model(self, output_dir=None):
            super().save_model(f"{output_dir or self.args.output_dir}/../exported")

        def _save(self, output_dir, **options):
            super()._save(output_dir, **options)
            shutil.copytree(output_dir, f"{output_dir}-backup")

    trainer_for(llama(), tmp_path / "out", [ASPCallback], (Exporting, TrainingArguments)).save_model()
    assert "config.json" in model_in(tmp_path / "exported")
    assert model_in(tmp_path / "exported") == model_in(tmp_path / "exported/overwritten/new-backup")


@pytest.mark.parametrize("count", [1, 2])
def test_a_second_run_is_turned_away(count, tmp_path):
    class StartAnother(TrainerCallback):
        def on_step_end(self, *_, **__):
            messages.extend(on_ranks(count, job.rejection, job.train, tmp_path))

    messages = []
    trainer_for(llama(), tmp_path, [ASPCallback, StartAnother], max_steps=1).train()
    assert len(messages) == count and all(f"Another run is using {tmp_path}" in text for text in messages)
    assert on_ranks(count, job.rejection, job.train, tmp_path) == [None] * count


class DieLeavingAWorker(TrainerCallback):
    """The child stands for a data loader's worker, which has all its parent's open files."""

    def on_step_end(self, args, *_, **__):
        reader, writer = os.pipe()
        if not (worker := os.fork()):
            os.setpgrp()
            os.write(writer, b".")
            time.sleep(60)
            os._exit(0)
        os.read(reader, 1)
        with open(f"{args.output_dir}/worker", "w") as file:
            print(worker, file=file)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_does_not_block_its_restart(tmp_path):
    with pytest.raises(RankError, match="died"):
        on_ranks(1, job.train, tmp_path, callbacks=[DieLeavingAWorker])
    try:
        assert trainer_for(llama(), tmp_path, [ASPCallback]).train().global_step == 6
    finally:
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)


def write_folder(path, dies=False):
    with new_folder(str(path), "source") as folder:
        (folder / "weights").touch()
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)


def test_the_next_command_removes_a_dead_partial_folder_but_no_live_one(tmp_path):
    with pytest.raises(RankError, match="died"):
        on_ranks(1, write_folder, tmp_path / "killed", dies=True)
    assert list(tmp_path.glob(".killed.partial-*/*/weights"))
    with new_folder(str(tmp_path / "live"), "source") as folder:
        (folder / "weights").touch()
        on_ranks(1, write_folder, tmp_path / "other")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()) == [
        "live/weights",
        "other/weights",
    ]
    assert len(os.listdir(tmp_path)) == 2
    with pytest.raises(ASPError, match="live"):
        write_folder(tmp_path / "live")
