"""Recognise commands whose effects no scratch layer can hold back."""

import contextlib
import itertools
import os
import re
import shlex

# These hand their work to another machine, to a daemon or to another user.
_LEAVING = re.compile(
    r"(ssh|pdsh|srun|sbatch|salloc|qsub|bsub|jsrun|condor_submit|sudo|su|systemd-run|tmux|screen|singularity|apptainer"
    r"|docker-compose|(docker|podman|nerdctl|kubectl)( .*)? (run|exec|start|compose|build|push|apply|create)"
    r"|ray (job submit|submit|exec|up)|sky (jobs )?launch|modal run)( |$)"
)
_BEFORE_COMMAND = re.compile(r"\w+=.*|if|then|else|do|exec|time|nohup|env")
_STORAGE = r"(aws|gsutil|gcloud|s5cmd|s3cmd|rclone|azcopy)( .*)?"
_TO_REMOTE = r"( .*)? [\w.@-]+:\S*( -\S+( [^-\s]\S*)?)*$"  # Only options follow a host:path or an s3://bucket/key.
_UPLOADING = re.compile(
    r"curl( .*)? (-[sSfLkv]*[dFT]|--(data|form|json|upload-file)|(-[sSfLkv]*X|--request)[ =]?(POST|PUT|PATCH|DELETE))"
    r"|wget .*--(post-|body-|method[ =](POST|PUT|PATCH|DELETE))"
    r"|(git( -[Cc] \S+)*|dvc) push\b|(hf|huggingface-cli) upload|wandb sync|(sendmail|mail|mailx) "
    rf"|{_STORAGE} (rm|delete|purge|put-object) |({_STORAGE} (cp|mv|put|r?sync|copy|copyto|move)|scp|rsync){_TO_REMOTE}"
)


def leaves(words: list[str]) -> bool:
    """Return whether a command does its work outside its own process and that process's children."""
    return bool(_LEAVING.match(_line(words)))


def first_that_leaves(script: str) -> str | None:
    """Return the name of the first such command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        with contextlib.suppress(ValueError):  # A quotation may go on in the next line.
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for is_gap, group in itertools.groupby(lexer, lambda word: not word.strip(";&|()")):
                words = [*itertools.dropwhile(_BEFORE_COMMAND.fullmatch, group)]
                if words and not is_gap and leaves(words):
                    return os.path.basename(words[0])
    return None


def uploads(words: list[str]) -> bool:
    return bool(_UPLOADING.match(_line(words)))


def _line(words: list[str]) -> str:
    return " ".join([os.path.basename(words[0]), *("_".join(word.split()) for word in words[1:])])
