//! Quantities and lists, as people say them.

use rucx_ucs::cost::Seconds;
use rucx_ucs::identity::{Identity, Rank};

const LONGEST_LIST: usize = 8;

/// `12 B`, `4 MiB`, `1.5 GiB`.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = count.max(1).ilog(1024);
    let number = format!("{:.1}", count as f64 / 1024f64.powi(power as i32));
    format!("{} {}", number.trim_end_matches(".0"), UNITS[power as usize])
}

/// `0.4 s`, `35 s`, `12 min`.
pub fn time(Seconds(seconds): Seconds) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} s"),
        ..180.0 => format!("{seconds:.0} s"),
        _ => format!("{:.0} min", seconds / 60.0),
    }
}

/// `rank 3`, or `node7:4242`.
pub fn name(process: &Identity) -> String {
    process.rank.map_or_else(|| process.to_string(), |rank| format!("rank {}", rank.0))
}

/// `rank 3`, `ranks 0, 1 and 2`, `ranks 0 and 2-63`, or a list of hosts and pids.
pub fn names<'a>(processes: impl IntoIterator<Item = &'a Identity>) -> String {
    let mut processes: Vec<_> = processes.into_iter().collect();
    processes.sort_by_key(|process| (process.rank, &process.host, process.pid));
    processes.dedup();
    match processes.iter().map(|process| process.rank).collect::<Option<Vec<_>>>() {
        Some(all) if !all.is_empty() => ranks(&all),
        _ => list(processes.into_iter().map(name).collect()),
    }
}

/// The same for ranks that are in order.
pub fn ranks(ranks: &[Rank]) -> String {
    let mut items = Vec::new();
    for run in ranks.chunk_by(|a, b| a.0.checked_add(1) == Some(b.0)) {
        match run {
            [first, _, _, .., last] => items.push((format!("{}-{}", first.0, last.0), run.len())),
            _ => items.extend(run.iter().map(|rank| (rank.0.to_string(), 1))),
        }
    }
    format!("{} {}", agree(ranks.len(), "rank", "ranks"), counted_list(items))
}

/// The word for one, or that for several.
pub fn agree<'a>(count: usize, one: &'a str, several: &'a str) -> &'a str {
    if count == 1 { one } else { several }
}

/// `a, b and c`, with a count in place of the end of a long one.
pub fn list(items: Vec<String>) -> String {
    counted_list(items.into_iter().map(|item| (item, 1)).collect())
}

/// Each item comes with the number of things that it stands for.
fn counted_list(mut items: Vec<(String, usize)>) -> String {
    if items.len() > LONGEST_LIST {
        let more = items.split_off(LONGEST_LIST - 1).iter().map(|(_, count)| count).sum();
        items.push((format!("{more} more"), more));
    }
    let items: Vec<_> = items.into_iter().map(|(item, _)| item).collect();
    match items.split_last() {
        Some((last, [])) => last.clone(),
        Some((last, others)) => format!("{} and {last}", others.join(", ")),
        None => "nobody".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_ranges() {
        let say = |numbers: Vec<u32>| ranks(&numbers.into_iter().map(Rank).collect::<Vec<_>>());
        assert_eq!([say(vec![3]), say(vec![0, 1, 2])], ["rank 3", "ranks 0, 1 and 2"]);
        assert_eq!(say((0..64).filter(|rank| *rank != 1).collect()), "ranks 0 and 2-63");
        assert_eq!(
            say((0..20).step_by(2).chain(30..40).collect()),
            "ranks 0, 2, 4, 6, 8, 10, 12 and 13 more"
        );
    }
}
