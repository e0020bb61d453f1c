"""A file that cannot grow is named. The train command's files are in train/test_commands.py."""

import sys

from tests.processes import run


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
