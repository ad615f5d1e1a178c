//! A store, an image made by umoci, and real registries to put it in.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::oci::{Layer, Layout, Registry, Server, response, tool};

pub struct World {
    folder: TempDir,
    /// Holds the image `1`, of two layers.
    pub layout: Layout,
    /// Every command's proxy, unless a test sets another. It forwards nothing.
    pub dead_end: Server,
}

impl World {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let layout = Layout(folder.path().join("layout").to_str().unwrap().into());
        let lower = Layer::new().folder("a").file("a/kept", "kept").file("a/gone", "gone").file("noise", noise());
        layout.add("1", [lower, Layer::new().file("a/.wh.gone", "").file("new", "new")], &["--config.cmd", "/new"]);
        Self { folder, layout, dead_end: Server::start(|_| response("502 Bad Gateway", "", b"")) }
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().into()
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(Path::new(&self.path(name)).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// Its host has no CA certificates, and Docker's config.json is the file of that name here. The folders `home` and
    /// `run` are the user's.
    pub fn cinderbox(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cinderbox"));
        command.args(arguments).env_clear().env("CINDERBOX_HOME", self.path("store"));
        command.env("DOCKER_CONFIG", self.path("")).env("PATH", format!("{}:/usr/bin:/bin", self.path("")));
        command.env("HOME", self.path("home")).env("XDG_RUNTIME_DIR", self.path("run"));
        command.env("SSL_CERT_FILE", "/dev/null").env("ALL_PROXY", format!("http://{}", self.dead_end.host));
        command
    }

    pub fn pull(&self, reference: &str) -> Command {
        self.cinderbox(&["image", "pull", reference])
    }

    pub fn images(&self) -> Vec<Value> {
        serde_json::from_str(&ok(&mut self.cinderbox(&["image", "ls", "--json"]))).unwrap()
    }

    pub fn image_folder(&self, name: &str) -> PathBuf {
        fs::canonicalize(self.path(&format!("store/tags/{}", name.replace('/', "%2f")))).unwrap()
    }

    /// The files of a stored image with their contents, as fsck.erofs reads them.
    pub fn files(&self, name: &str) -> Vec<(String, Vec<u8>)> {
        let out = tempfile::tempdir_in(self.path("")).unwrap();
        let (root, image) = (out.path().join("root"), self.image_folder(name).join("image"));
        tool("fsck.erofs", &[&format!("--extract={}", root.display()), image.to_str().unwrap()]);
        let read = |path: PathBuf| (path.strip_prefix(&root).unwrap().display().to_string(), fs::read(path).unwrap());
        walk(&root).into_iter().filter(|path| path.is_file()).map(read).collect()
    }

    /// Asserts that `name` is the layout's image `1`.
    #[track_caller]
    pub fn assert_has(&self, name: &str) {
        let expected = [("a/kept", b"kept".to_vec()), ("new", b"new".to_vec()), ("noise", noise())];
        assert!(self.files(name) == expected.map(|(path, content)| (path.to_owned(), content)), "{name} differs");
    }

    /// Asserts that `command` fails with `cause`, gives `remedy` below it, and leaves the store as it was.
    #[track_caller]
    pub fn refuses(&self, command: &mut Command, cause: &str, remedy: &str) -> String {
        let before = self.listing();
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let (first, rest) = stderr.split_once('\n').unwrap_or_default();
        assert!(first.contains(cause) && rest.contains(remedy), "expected {cause:?} and {remedy:?}: {stderr}");
        assert_eq!((output.status.code(), output.stdout, self.listing()), (Some(125), Vec::new(), before));
        stderr
    }

    pub fn listing(&self) -> Vec<(PathBuf, u64, u64)> {
        let paths = walk(Path::new(&self.path("store"))).into_iter().filter(|path| !path.ends_with("tmp"));
        paths.map(|path| path.symlink_metadata().map(|it| (path, it.ino(), it.len())).unwrap()).collect()
    }

    pub fn manifest(&self) -> Value {
        let path = self.layout.blob(self.layout.entry("1")["digest"].as_str().unwrap());
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }

    /// An open registry with the image `app:1`.
    pub fn registry(&self) -> Registry {
        let registry = self.registry_with(&[]);
        self.layout.copy("1", &format!("docker://{}/app:1", registry.host), &[]);
        registry
    }

    /// Adds the image `arm` to the layout, and returns the entries of an index that has it and then `1`.
    pub fn two_platforms(&self) -> [Value; 2] {
        self.layout.add("arm", [Layer::new().file("arm", "")], &["--architecture", "arm64"]);
        [("arm", "arm64"), ("1", "amd64")].map(|(tag, architecture)| {
            let mut entry = self.layout.entry(tag);
            entry.as_object_mut().unwrap().remove("annotations");
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            entry
        })
    }

    /// All registries of one world have the same images.
    pub fn registry_with(&self, settings: &[(&str, &str)]) -> Registry {
        Registry::start(&self.path("registry"), settings)
    }

    /// The files of a self-signed certificate and of its key.
    pub fn certificate(&self) -> (String, String) {
        let (certificate, key) = (self.path("certificate.pem"), self.path("key.pem"));
        let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext basicConstraints=critical,CA:FALSE \
                       -addext subjectAltName=IP:127.0.0.1,DNS:registry.invalid";
        tool("openssl", &[request.split(' ').collect(), vec!["-out", &certificate, "-keyout", &key]].concat());
        (certificate, key)
    }
}

/// Asserts a silent success, and returns the output.
#[track_caller]
pub fn ok(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";

/// Gives `app:TAG` to an index of the media type `kind`, and returns that name.
pub fn push_index(registry: &Registry, tag: &str, kind: &str, entries: &[Value]) -> String {
    let index = json!({"schemaVersion": 2, "mediaType": kind, "manifests": entries}).to_string();
    let (header, url) = (format!("Content-Type: {kind}"), format!("http://{}/v2/app/manifests/{tag}", registry.host));
    tool("curl", &["-qfsS", "--noproxy", "*", "-X", "PUT", "-H", &header, "-d", &index, &url]);
    format!("{}/app:{tag}", registry.host)
}

/// 600 KB that do not compress.
pub fn noise() -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).flat_map(u64::to_be_bytes).take(600_000).collect()
}

fn walk(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let below = |path: &PathBuf| if path.is_symlink() { Vec::new() } else { walk(path) };
    paths.iter().flat_map(|path| [vec![path.clone()], below(path)].concat()).collect()
}
