"""A channel's root as outsiders see it, and a work folder to run the commands in."""

import contextlib
import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests
from pypi_simple import ProjectPage, RepositoryPage

from apex_wheels.cli.program import Program, namespace
from tests.support.results import make_result

FAMILY = "gfx94X-dcgpu"
INDEX = f"v2/{FAMILY}/"
STAGING = f"v2-staging/{FAMILY}/"


def get(url):
    """What a client gets, or None."""
    if url.startswith("file:"):
        path = Path(url2pathname(urlsplit(url).path))
        path = path / "index.html" if url.endswith("/") else path
        return path.read_bytes() if path.is_file() else None
    reply = requests.get(url, timeout=60)
    return reply.content if reply.ok else None


class Site:
    def packages(self, index=INDEX, project="apex", page=""):
        """A project's links by file name, as an independent client reads them."""
        url = f"{self.url}{index}{project}/{page}"
        found = ProjectPage.from_html(project, get(url) or b"", base_url=url).packages
        return {package.filename: package for package in found}

    def projects(self, index=INDEX):
        return [link.text for link in RepositoryPage.from_html(get(self.url + index) or b"").links]

    def json_files(self, index=INDEX, project="apex"):
        document = json.loads(get(f"{self.url}{index}{project}/index.json") or b'{"files": []}')
        return {file["filename"]: file for file in document["files"]}

    def front_page(self):
        return (get(f"{self.url}index.html") or b"").decode()

    def assert_no_link_dangles(self, index=INDEX):
        for project in self.projects(index):
            assert get(f"{self.url}{index}{project}/") or get(f"{self.url}{index}{project}/index.html")
        for package in [*self.packages(index).values(), *self.packages(index, page="index.html").values()]:
            assert hashlib.sha256(get(package.url)).hexdigest() == package.digests["sha256"]
            if package.has_metadata:
                assert hashlib.sha256(get(package.metadata_url)).hexdigest() == package.metadata_digests["sha256"]
        for file in self.json_files(index).values():
            assert len(get(self.url + index + file["url"].removeprefix("../"))) == file["size"]
        for link in RepositoryPage.from_html(self.front_page(), base_url=self.url).links:
            stays_on_the_page = link.attrs["href"].startswith("#")
            assert stays_on_the_page or get(link.url), link.url


class FolderSite(Site):
    def __init__(self, root):
        self.root, self.to, self.url = root, str(root), root.as_uri() + "/"

    def put(self, key, content):
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).write_bytes(content)

    def remove(self, key):
        (self.root / key).unlink()

    def snapshot(self):
        """Every key, with something that changes when it is written."""
        files = [path for path in self.root.rglob("*") if path.is_file() and ".incoming" not in path.parts]
        return {str(path.relative_to(self.root)): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


class BucketSite(Site):
    def __init__(self, minio, prefix="some/prefix/", public=True):
        self.minio, self.bucket, self.prefix = minio, minio.bucket(public), prefix
        self.to, self.url = f"s3://{self.bucket}/{prefix}", f"{minio.endpoint}/{self.bucket}/{prefix}"

    def put(self, key, content):
        self.minio.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=content)

    def remove(self, key):
        self.minio.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    def snapshot(self):
        objects = self.minio.objects(self.bucket)
        return {key.removeprefix(self.prefix): (item["ETag"], item["LastModified"]) for key, item in objects.items()}


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Desk:
    """A user's folder. Commands run in this process, through the real command line."""

    def __init__(self, home, site):
        home.mkdir(parents=True, exist_ok=True)
        self.home, self.site, self.dist = home, site, home / ".work" / "dist"

    def build(self, *cell, **options):
        return make_result(self.dist, *cell, **options)

    def configure(self, text):
        (self.home / "apex-wheels.toml").write_text(text)

    def invoke(self, *words, code=0):
        out, err, ended = io.StringIO(), io.StringIO(), 0
        with contextlib.chdir(self.home), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                Program(namespace=namespace).run(["apex-wheels", *map(str, words)])
            except SystemExit as stop:
                ended = stop.code
        assert code in (ended, None), out.getvalue() + err.getvalue()
        return Outcome(ended, out.getvalue(), err.getvalue())

    def dev(self, task, *words, code=0):
        return self.invoke(task, *words, "--dev", "--to", self.site.to, code=code)

    def release(self, *cell, **options):
        """Build one cell and publish it."""
        wheel = self.build(*cell, **options)
        self.dev("publish")
        return wheel
