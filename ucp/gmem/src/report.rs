//! `gmem/group/<name>/`

use rucx_ucs::tree::{Dir, Source};

use crate::space::Roster;
use crate::{Memory, group};

impl Source for group::Shared {
    fn describe(&self, dir: &mut Dir) {
        let client = &self.store.0;
        dir.file("rank", client.rank.0);
        dir.file("size", self.size);
        dir.file("store", client.url.escape_debug());
        let state = if client.is_serving() { "serving" } else { "connected" };
        dir.file("store_state", if client.lost().is_some() { "lost" } else { state });
        dir.link("context", format_args!("../../../ucp/context/{}", self.context.name()));
    }
}

impl Source for Roster {
    fn describe(&self, dir: &mut Dir) {
        let used = || Memory::ALL.into_iter().filter(|&memory| self.layout.strides[memory as usize] > 0);
        let is_joined = self.member(self.rank).is_some_and(|own| own.is_present());
        dir.file("state", if is_joined { "joined" } else { "not joined" });
        for memory in used() {
            dir.file(&format!("{memory}/base"), format_args!("{:#x}", self.layout.bases[memory as usize]));
            dir.file(&format!("{memory}/stride"), self.layout.strides[memory as usize]);
        }
        for member in self.members() {
            dir.dir(&format!("member/{}", member.rank.0), |dir| {
                dir.file("peer_name", &member.identity);
                used()
                    .for_each(|memory| dir.file(&format!("{memory}_share"), member.shares[memory as usize]));
                dir.file("route", member.route());
                if member.is_neighbour() {
                    dir.link_to_peer("peer", &member.identity);
                }
            });
        }
    }
}
