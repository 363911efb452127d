//! Collectives that cannot end, locks, and ranks that others wait for.

use rucx_tests::{Host, Mpi};

use crate::{finding, hang, job, note};

fn a_skipped_collective_is_traced_to_its_line(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "skip", 3);
    let told = finding(&host, &[], "skipped_collective", &[2]);
    told.assert_says(&[
        "ranks 0 and 1 are in MPI_Allreduce on MPI_COMM_WORLD; rank 2 is not, and ",
        " in MPI_Finalize",
    ]);
    let places = ["the sum", "the end"].map(|comment| told.at("hangs.c", comment));
    assert_eq!(places, [Some(vec![0, 1]), Some(vec![2])], "{told}");
}

fn a_skipped_nonblocking_collective_is_traced_to_its_wait(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "nonblocking", 3);
    let told = finding(&host, &[], "not_progressing", &[2]);
    told.assert_says(&["(a collective on MPI_COMM_WORLD)", "It has skipped a collective"]);
    assert_eq!(told.at("hangs.c", "the wait"), Some(vec![0, 1]), "{told}");
}

fn a_rank_that_receives_instead_is_named(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "receive", 3);
    let told = finding(&host, &[], "skipped_collective", &[2]);
    told.assert_says(&[
        "rank 2 is not, and has been in MPI_Recv for ",
        "from rank 0 (tag 4, MPI_COMM_WORLD)",
    ]);
    assert_eq!(told.at("hangs.c", "the receive"), Some(vec![2]), "{told}");
}

fn mismatched_collectives_are_told_by_their_tags_alone(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "mismatch", 3);
    let told = finding(&host, &["--stacks", "never"], "mismatched_collective", &[2]);
    told.assert_says(&[
        "are in MPI_Allreduce on",
        "has been in MPI_Barrier on MPI_COMM_WORLD",
        "the same order",
    ]);
    assert_eq!(told.at("hangs.c", "the sum"), None, "{told}");
}

fn a_collective_on_the_wrong_communicator_is_found(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "communicator", 3);
    let told = finding(&host, &[], "mismatched_collective", &[2]);
    told.assert_says(&["has been in MPI_Allreduce on communicator 0x", "Pass the same communicator"]);
}

fn differing_roots_are_found(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "roots", 2);
    finding(&host, &[], "differing_roots", &[0, 1]).assert_says(&["are in MPI_Bcast on", "the same root"]);
}

fn a_deadlock_in_one_half_is_found_while_the_other_computes(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "halves", 4);
    finding(&host, &[], "deadlock", &[1, 3]).assert_says(&["from rank 3 (tag 5, communicator 0x"]);
}

fn ranks_that_probe_for_one_another_are_found(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "probe", 2);
    finding(&host, &[], "deadlock", &[0, 1]).assert_says(&[" in MPI_Probe"]);
}

fn a_lock_that_is_held_into_a_barrier_is_found(mpi: Mpi) {
    let host = Host::alone();
    let _job = hang(job(mpi, &host), mpi, "lock", 3);
    finding(&host, &[], "window_lock", &[2])
        .assert_says(&["ranks 0 and 1 wait for a window's lock", "MPI_Win_unlock"]);
}

#[test]
fn open_mpis_own_windows_hide_no_lock_and_are_not_cleared() {
    let (mpi, hosts) = (Mpi::OpenMpi4, [Host::alone(), Host::alone()]);
    let locked = hang(job(mpi, &hosts[0]).with_defaults(), mpi, "lock", 3);
    finding(&hosts[0], &[], "window_lock", &[2]);
    drop(locked);
    let _waiting = hang(job(mpi, &hosts[1]).with_defaults(), mpi, "window", 2);
    let told = note(&hosts[1], "bypassed", &[0]);
    told.assert_says(&["--mca osc ucx,sm"]);
    assert!(!told.is_complete(), "{told}");
}

fn a_rank_that_spins_in_its_own_code_is_named(mpi: Mpi) {
    let host = Host::alone();
    let job = hang(job(mpi, &host), mpi, "spin", 3);
    let told = note(&host, "busy", &[2]);
    told.assert_says(&["rank 2 has been computing for ", "holds up ranks 0 and 1", "waiting for rank 2"]);
    assert_eq!(told.at("hangs.c", "the loop"), Some(vec![2]), "{told}");
    job.release();
}

fn a_sender_that_the_budget_stalls_names_the_setting(mpi: Mpi) {
    let host = Host::alone();
    let job = hang(job(mpi, &host).env("UCX_UNEXPECTED_BUDGET", "64K"), mpi, "flood", 2);
    note(&host, "over_budget", &[1]).assert_says(&["rank 0 cannot send", "UCX_UNEXPECTED_BUDGET=64K"]);
    job.release();
}

under_each!([mpich4: Mpich4, openmpi4: OpenMpi4, mpich5: Mpich5, openmpi5: OpenMpi5] [
    a_skipped_collective_is_traced_to_its_line,
    a_skipped_nonblocking_collective_is_traced_to_its_wait,
    a_rank_that_receives_instead_is_named,
    mismatched_collectives_are_told_by_their_tags_alone,
    a_collective_on_the_wrong_communicator_is_found,
    differing_roots_are_found,
    a_deadlock_in_one_half_is_found_while_the_other_computes,
    ranks_that_probe_for_one_another_are_found,
    a_lock_that_is_held_into_a_barrier_is_found,
    a_rank_that_spins_in_its_own_code_is_named,
    a_sender_that_the_budget_stalls_names_the_setting,
]);
