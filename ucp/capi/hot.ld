/* Lays the functions that every tagged message passes side by side. A rank that shares its core, or that computes
   between its calls, has to look up each page of code anew. A name that matches nothing does no harm. */
SECTIONS {
    .text.messages : {
        *(.text.ucp_tag_send_nbx .text.ucp_tag_recv_nbx .text.ucp_request_free .text.ucp_worker_progress)
        *(.text.*7exports3tag*send_any* .text.*7exports3tag*send_in_turn* .text.*7exports3tag*receive_unposted*)
        *(.text.*3ops3tag*take_whole* .text.*3ops3tag*keep_*)
        *(.text.*8matching*Unexpected*scan* .text.*8matching*Unexpected*search*)
        *(.text.*8dispatch*on_undelivered* .text.*8progress*receive_more* .text.*4span*copy*)
        *(.text.*ShmIface*Am*poll* .text.*ShmIface*Am*send*)
        *(.text.*ShmIface*Am*expect_reply* .text.*ShmIface*Am*can_leave_rest*)
        *(.text.*3shm5round*take_* .text.*3shm5round*catch_up* .text.*3shm5round*poll_after_upkeep*)
        *(.text.*3shm8receiver*take_inline* .text.*3shm8receiver*release* .text.*3shm8receiver*fetch_batch*)
        *(.text.*3shm*reclaim* .text.*3shm6sender*warm* .text.*3shm5cache*by_32_bytes* .text.*ShmIface5stage*)
        *(.text.*8progress8on_other*)
    }
} INSERT BEFORE .text;
