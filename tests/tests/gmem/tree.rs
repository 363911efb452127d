//! Groups, pools, segments and members in the mounted tree.

use std::process::Command;
use std::{env, fs};

use rucx_gmem::{Group, Memory, Options, Rank, Secret, SegmentId};
use rucx_tests::{Host, Mount, Process, run, scratch, wait_until};

use crate::scenarios::{joined, next};
use crate::site::{PATIENCE, this_test};

const SECRET: &str = "not for the tree";

#[test]
fn the_mount_follows_the_members_and_shows_no_secret() {
    if let Ok(release) = env::var("TEST_RELEASE") {
        let group = Group::connect(Options::new("tcp://127.0.0.1:7700").secret(Secret::new(SECRET).unwrap()))
            .unwrap();
        let (pool, segment) =
            (joined(&group, Memory::Host, 1), group.segment(SegmentId(3), Memory::Host, 1).unwrap());
        pool.put(pool.address(Memory::Host, next(&group)).unwrap(), SECRET.as_bytes())
            .and(group.barrier())
            .unwrap();
        println!("the base is {:?}\n", segment.base());
        return wait_until("the test has looked", || {
            fs::exists(format!("{release}/{}", group.rank().0)).unwrap()
        });
    }
    let (host, folder) = (Host::alone(), scratch());
    let mount = Mount::start(&host);
    let [mut first, mut second] = [0, 1].map(|rank| {
        let mut command = host.command(env::current_exe().unwrap());
        command.env("TEST_RELEASE", folder.path()).env("WORLD_SIZE", "2").env("RANK", rank.to_string());
        Process::spawn(this_test(&mut command), PATIENCE)
    });
    [&mut first, &mut second].into_iter().for_each(|rank| rank.wait_for_output("the base is"));
    let group = mount.of(first.id()).join("gmem/group/gmem_0");
    let listing = || {
        let text = run(Command::new("grep").current_dir(&group).args(["-r", "", "."]));
        let mut lines = Vec::from_iter(
            text.lines().filter(|line| !line.contains("peer_name")).map(|line| line[2..].to_owned()),
        );
        lines.sort();
        lines
    };
    let base = first.stdout().split("the base is ").nth(1).unwrap().lines().next().unwrap().to_owned();
    let mut expected = vec![
        "pool/0/host/base:0x4000000000000000".to_owned(),
        "pool/0/host/stride:2097152".into(),
        "pool/0/member/0/host_share:2097152".into(),
        "pool/0/member/0/route:own".into(),
        "pool/0/member/1/host_share:2097152".into(),
        "pool/0/member/1/route:mapped".into(),
        "pool/0/state:joined".into(),
        "rank:0".into(),
        format!("segment/3/host/base:{base}"),
        "segment/3/host/stride:65536".into(),
        "segment/3/member/0/host_share:65536".into(),
        "segment/3/member/0/route:own".into(),
        "segment/3/member/1/host_share:65536".into(),
        "segment/3/member/1/route:mapped".into(),
        "segment/3/state:joined".into(),
        "size:2".into(),
        "store:tcp://127.0.0.1:7700".into(),
        "store_state:serving".into(),
    ];
    // Being all there is, that also shows that no secret, key or payload is.
    assert_eq!(listing(), expected);
    let text = |path| fs::read_to_string(group.join(path)).unwrap();
    assert!(text("pool/0/member/1/peer_name").ends_with(&format!(":{})\n", second.id())));
    assert_eq!(text("pool/0/member/1/peer/gmem/group/gmem_0/rank"), "1\n");
    assert!(text("context/worker/pool-0/thread_mode").contains("multi"));

    let release = |Rank(rank)| fs::write(folder.path().join(rank.to_string()), "").unwrap();
    release(Rank(1));
    second.succeed();
    let is_gone = |space| group.join(space).join("member").read_dir().unwrap().count() == 1;
    wait_until("the member has gone", || is_gone("pool/0") && is_gone("segment/3"));
    expected.retain(|line| !line.contains("member/1"));
    assert_eq!(listing(), expected);
    release(Rank(0));
    first.succeed();
}
