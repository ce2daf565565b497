"""Logs and outputs on a real S3 server."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import densedemo
from densedemo.data.converters.pieces import Piece
from densedemo.data.sources.listing import find_logs
from densedemo.object_stores import paths
from tests.support import data, internals, lake
from tests.support.lake import converted
from tests.support.minio import PASSWORD

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("minio")]
CONVERT = ["convert", "table", "--categorical=user", "--output=x"]


def test_folders_patterns_and_every_format_give_the_local_bytes(minio, bucket, here):
    expected = converted(lake.write_days("log"))
    Path("log/_SUCCESS").touch()
    Path("log/.hidden").mkdir()
    lake.write_tfrecord("log/.hidden/records é", lake.rows(), "GZIP")
    minio.copy(here / "log", f"{bucket}/log")
    for name in (
        "log",
        "log/",
        "log/day=*/*.parquet",
        "**/part-?.parquet",
        "log/day=2024-05-0{1..3}",
        "log/.hidden/records é",
    ):
        assert converted(f"s3://{bucket}/{name}") == expected, name
    assert converted(f"log/day=2024-05-01,s3a://{bucket}/log/*02,s3://{bucket}/log/*03") == expected


def test_over_a_thousand_objects_are_all_read_in_order(minio, bucket):
    client = minio.client()

    def put(number):
        with client.open_output_stream(f"{bucket}/log/shard={number % 2}/part-{number}") as stream:
            stream.write(b"n,a\n%d,x\n" % number)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(put, range(1050)))
    assert len(find_logs([f"s3://{bucket}/log"])) == 1050
    found = lake.columns(f"s3://{bucket}/log/shard=1/*99", "--categorical=a", "--numeric=n")
    assert found["n"] == list(range(99, 1000, 100))


def test_a_data_file_goes_to_the_store_and_trains_from_it(minio, bucket, cluster, refused, capsys):
    url = f"s3://{bucket}/train.file"
    expected = converted(lake.write_days("log"))
    for _ in range(2):  # It replaces a file of its own kind.
        assert data.tool("convert", "table", "log", "--features=lake.toml", f"--output={url}") == 0
    assert minio.keys(bucket) == ["train.file"]
    assert minio.client().open_input_file(f"{bucket}/train.file").read() == expected
    assert densedemo.Reader(url, 10).batches.order == densedemo.Reader("out.file", 10).batches.order
    assert data.tool("inspect", url) == 0 and "samples    60" in capsys.readouterr().out
    minio.copy(Path("lake.toml").absolute(), f"{bucket}/notes")
    assert "is not replaced" in refused(
        "convert", "table", "log", "--categorical=user", f"--output=s3://{bucket}/notes"
    )


def test_wrong_keys_a_missing_bucket_and_a_missing_key_are_named(
    minio, bucket, refused, monkeypatch
):
    assert "there is no bucket s3://absent" in refused(*CONVERT, "s3://absent/log")
    assert "Check the bucket's name" in refused(
        *CONVERT, lake.write_days("log"), "--output=s3://absent/x"
    )
    assert f"s3://{bucket}/log does not exist" in refused(*CONVERT, f"s3://{bucket}/log")
    assert "no file matches" in refused(*CONVERT, f"s3://{bucket}/log/*")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    paths._connect.cache_clear()
    message = refused(*CONVERT, f"s3://{bucket}/log")
    assert "refuses the credentials" in message and "wrong-secret" not in message


def test_bad_credentials_for_google_are_named(here, refused):
    """Those that `conftest.py` names are empty, so no request is sent."""
    assert "refuses the credentials" in refused(*CONVERT, "gs://bucket/log")


@pytest.mark.parametrize(
    "url", ["s3://key:{}@bucket/log", "s3://key:a/{}@bucket", "a,gs://bucket/log?secret_key={}"]
)
def test_a_secret_in_a_url_is_refused_without_being_repeated(here, refused, url):
    url = url.format(PASSWORD)
    assert PASSWORD not in (message := refused(*CONVERT, url)) and "in the environment" in message
    for flag in ("data_filename", "checkpoint_dir"):
        with pytest.raises(densedemo.DenseDemoError, match="in the environment"):
            internals.parse([f"--{flag}={url}"])


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_server_that_goes_away_in_the_middle_is_no_damaged_file(
    minio, bucket, here, refused, monkeypatch, kind
):
    lake.write("parquet", {"user": range(99)})
    Path("csv").write_text("user,n\n" + "1,2\n" * 3_000_000)
    minio.copy(here / kind, f"{bucket}/log")
    rows = Piece.rows

    def rows_until_the_server_dies(*arguments):
        for samples in rows(*arguments) if kind == "csv" else ():
            yield samples
            minio.kill()
        minio.kill()
        yield from rows(*arguments)

    monkeypatch.setattr(Piece, "rows", rows_until_the_server_dies)
    message = refused(*CONVERT, f"s3://{bucket}/log")
    assert f"cannot reach s3://{bucket}/log" in message and "corrupt" not in message
