//! Turns the list of protocols into one type that has the state of each, and passes each call on.

macro_rules! protocols {
    ($($file:ident::$state:ident,)*) => {
        $(pub(crate) mod $file;)*

        pub(crate) use self::all::Protocols;

        mod all {
            use rucx_ucs::Result;

            use super::interface::{Proto, Release, Step, Taken};
            use crate::conn::{Cx, Payload, RdmaOp, Sink};
            use crate::request::Request;
            use crate::select::{Estimate, Plan, Query, SelectKey};
            use crate::types::{ConnId, ProtoId, RequestId};
            use crate::wire::{Message, Rts};

            #[expect(non_camel_case_types, reason = "they are the files' names")]
            enum File { $($file,)* }

            pub(crate) struct Protocols {
                $($file: super::$file::$state,)*
                /// Whether any may have work for `progress`. Every progress call asks, so it is one word for them all.
                is_busy: bool,
            }

            impl Default for Protocols {
                fn default() -> Protocols {
                    Protocols { $($file: Proto::new(ProtoId(File::$file as u8)),)* is_busy: false }
                }
            }

            /// Gives one protocol a call that may leave it with work.
            #[inline(always)]
            fn call<P: Proto, T>(protocol: &mut P, is_busy: &mut bool, call: impl FnOnce(&mut P) -> T) -> T {
                let outcome = call(protocol);
                *is_busy |= protocol.is_busy();
                outcome
            }

            impl Protocols {
                pub fn estimate(query: Query<'_>) -> Vec<(ProtoId, Estimate<'_>)> {
                    let mut rows = Vec::new();
                    $(rows.extend(<super::$file::$state>::estimate(query).into_iter().map(|row| (ProtoId(File::$file as u8), row)));)*
                    rows
                }

                pub fn advance(&mut self, cx: &mut Cx, id: RequestId, key: SelectKey, plan: Plan) -> Step {
                    $(if plan.by.0 == File::$file as u8 {
                        return call(&mut self.$file, &mut self.is_busy, |it| it.advance(cx, id, key, plan));
                    })*
                    Step::Reselect(key)
                }

                pub fn fetch(&mut self, cx: &mut Cx, id: RequestId, rts: Rts, key: SelectKey, plan: Plan) -> Step {
                    $(if plan.by.0 == File::$file as u8 {
                        return call(&mut self.$file, &mut self.is_busy, |it| it.fetch(cx, id, rts, key, plan));
                    })*
                    Step::Reselect(key)
                }

                pub fn resume(&mut self, cx: &mut Cx, id: RequestId) -> Option<Step> {
                    None$(.or_else(|| call(&mut self.$file, &mut self.is_busy, |it| it.resume(cx, id))))*
                }

                #[inline(always)]
                pub fn on_message(&mut self, cx: &mut Cx, conn: ConnId, message: Message, payload: Payload<'_>) -> Result<Taken> {
                    $(match call(&mut self.$file, &mut self.is_busy, |it| it.on_message(cx, conn, message, payload))? {
                        Taken::No => {}
                        taken => return Ok(taken),
                    })*
                    Ok(Taken::No)
                }

                pub fn on_landed(&mut self, cx: &mut Cx, conn: ConnId, message: Message, sink: &Sink) -> Result<()> {
                    $(call(&mut self.$file, &mut self.is_busy, |it| it.on_landed(cx, conn, message, sink))?;)*
                    Ok(())
                }

                pub fn on_completion(&mut self, cx: &mut Cx, op: RdmaOp, result: Result<u64>) {
                    $(if op.by.0 == File::$file as u8 {
                        return call(&mut self.$file, &mut self.is_busy, |it| it.on_completion(cx, op, result));
                    })*
                }

                #[inline(always)]
                pub fn is_busy(&self) -> bool {
                    self.is_busy
                }

                #[inline(never)]
                pub fn progress(&mut self, cx: &mut Cx) -> usize {
                    let work = 0 $(+ self.$file.progress(cx))*;
                    self.is_busy = $(self.$file.is_busy())|*;
                    work
                }

                pub fn abort(&mut self, cx: &mut Cx, id: RequestId, request: &mut Request) -> Release {
                    let is_in_use = $((call(&mut self.$file, &mut self.is_busy, |it| it.abort(cx, id, request)) == Release::InUse))|*;
                    if is_in_use { Release::InUse } else { Release::Free }
                }

                pub fn stage(&self, id: RequestId) -> Option<&'static str> {
                    None$(.or_else(|| self.$file.stage(id)))*
                }

                pub fn forget(&mut self, conn: ConnId) {
                    $(call(&mut self.$file, &mut self.is_busy, |it| it.forget(conn));)*
                }
            }
        }
    };
}

pub(super) use protocols;
