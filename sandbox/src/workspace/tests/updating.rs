//! Updating a copy in place.

use super::super::send::Earlier;
use super::super::survey::Survey;
use super::*;

impl Bench {
    /// Also returns how many entries were sent.
    fn update(&mut self) -> (Survey, u64) {
        let mut tree = Vec::new();
        Source::open(&self.path("guest")).unwrap().send(&mut tree).unwrap();
        let mut input = tree.as_slice();
        let stream = Stream::new(&mut input, &drop, &explain, ROOM, Duration::MAX);
        let survey = self.workspace.survey(stream, &|folder| Ok(folder == b"tool/cache")).unwrap();
        survey.stale.iter().for_each(|path| _ = self.sh("guest", &format!("rm -r '{}'", as_path(path).display())));

        let (mut tree, earlier) = (Vec::new(), Some(Earlier { files: &survey.files, stays: true }));
        let git = GitEnvironment::new(self.variables());
        self.baseline = self.workspace.write_tree(&mut tree, &explain, &git, None, earlier).unwrap().baseline;
        self.workspace.self_ignored = survey.self_ignored.clone();
        let guest = Destination { path: &self.path("guest"), name: None, trust: Trust::None { limit: ROOM } };
        (survey, tree::receive(&mut tree.as_slice(), &guest).unwrap().entries)
    }
}

#[test]
fn every_change_of_type_arrives_and_what_is_ignored_stays() {
    let mut bench = Bench::new(
        "mkdir -p to-file/in to-link gone/deep half; printf '*.o\\nout/\\n' >.gitignore
        echo 0 | tee to-file/in/a to-link/a gone/deep/a half/a to-folder; ln -s half link-to-folder; ln -s a link",
    );
    bench.sh(
        "guest",
        "mkdir -p out tool/cache; touch out/a {half,to-file,.}/a.o tool/{cache/,}a new; mkfifo pipe taken",
    );
    bench.sh(
        "host",
        "rm -r to-* gone half link*; mkdir to-folder link-to-folder; ln -s .. to-link; ln -s b link
        echo 1 | tee to-file to-folder/a link-to-folder/a out taken a.o",
    );
    let (survey, _) = bench.update();
    assert_eq!(survey.self_ignored, [b"tool/cache"]);
    assert_eq!(bench.diff().0, "");
    bench.sh("guest", "test ! -s a.o; rm a.o half/a.o tool/cache/a pipe; rmdir half tool/cache tool; test ! -e gone");
    bench.sh("host", "rm a.o");
    assert_eq!(bench.survey("guest"), bench.survey("host"));
}

#[test]
fn only_what_differs_is_sent_and_only_new_contents_get_a_new_time() {
    let mut bench = Bench::new("echo 0 | tee same mode changed; ln -s same link; touch -hd @1000 *");
    bench.sh("host", "chmod 755 mode; echo 1 | tee changed new; touch -hd @2000 *");
    // The top folder is one of them.
    assert_eq!(bench.update().1, 4);
    assert_eq!(
        bench.sh("guest", "stat -c %Y same mode link; find * -newermt 2020-01-01"),
        "1000 1000 1000 changed new"
    );
    assert_eq!(bench.survey("guest"), bench.survey("host"));
    assert_eq!(bench.update().1, 1);
}

#[test]
fn each_repository_becomes_the_hosts() {
    let mut bench = Bench::new("git init -qb main; echo 0 >a; git add a; commit; git branch old");
    bench.sh("guest", "git branch own; git init -q clone; touch .git/index.lock");
    bench.sh("host", "git branch -qD old; git mv a b; commit; git gc -q");
    bench.update();
    let state = "git fsck; git status --short; git for-each-ref; ls; test ! -e .git/index.lock";
    assert_eq!(bench.sh("guest", state), bench.sh("host", state));
}
