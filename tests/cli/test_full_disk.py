"""A file that cannot grow is named. The train command's files are in test_train.py."""

import sys

from tests.processes import launcher, run, script


def test_the_token_and_the_files_of_run_are_named(tmp_path):
    code = """if True:
        import resource, tempfile
        import pycollective as pc
        from pycollective._bootstrap.token import default_token
        tempfile.gettempdir()
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        for write in (default_token, lambda: pc.run(print, 1)):
            try:
                write()
            except OSError as error:
                print(error.filename)
    """
    env = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PYCOLLECTIVE_TOKEN": ""}
    names = run([sys.executable, "-B", "-c", code], env).stdout.splitlines()
    assert names == [f"{tmp_path}/.pycollective/token", str(tmp_path)]


def test_the_output_of_a_job_is_named(tmp_path):
    with open("/dev/full", "w") as full:
        done = run([*launcher("run", 2), script(tmp_path, "print(1)")], check=False, stdout=full)
    assert done.returncode == 2 and done.stderr.endswith("device: 'standard output'\n")
