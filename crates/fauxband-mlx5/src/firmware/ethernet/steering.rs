//! RQTs, TIRs, the flow table entries that lead to them, and those entries' counters.

use crate::firmware::{Command, Firmware, Name, Object, Session, opcode};
use fauxband_transport::adapter::{Outcome, Refusal, at_most};
use fauxband_transport::ethernet::{
    Hash, MAX_FLOW_COUNTERS, MAX_RULES, MAX_TABLE_ENTRIES, Receiver, Rule,
};
use fauxband_wire::ib::Qpn;
use fauxband_wire::verbs::ObjectKind;
use std::any::Any;
use std::collections::BTreeMap;

pub const MAX_RQT_SIZE: u32 = 2048;

/// What is taken of the adapter's tables.
#[derive(Default)]
pub struct SteeringSpace {
    /// The end of each RQT's entries, by their start.
    tables: BTreeMap<u32, u32>,
    /// By index, each with its TIR.
    rules: BTreeMap<u32, (Rule, Option<u32>)>,
}

impl SteeringSpace {
    fn find_table_room(&self, room: u32) -> Option<u32> {
        let ends = [0].into_iter().chain(self.tables.values().copied());
        let starts = self.tables.keys().copied().chain([MAX_TABLE_ENTRIES]);
        ends.zip(starts).find(|(end, next)| next - end >= room).map(|(end, _)| end)
    }
}

impl Firmware {
    /// Whoever owns it.
    fn detail_of<T: Any>(&self, name: Name) -> Option<&T> {
        self.objects.get(&name)?.detail.as_ref()?.downcast_ref()
    }

    fn receiver(&self, tirn: u32) -> Option<Receiver> {
        let &Tir { domain, dispatch, hash, loopback } = self.detail_of((ObjectKind::Tir, tirn))?;
        let receiver = Receiver {
            number: tirn,
            domain,
            takes_own_unicast: loopback.unicast.into(),
            takes_own_multicast: loopback.multicast.into(),
            hash,
            ..Receiver::default()
        };
        Some(match dispatch {
            Dispatch::Direct(rqn) => Receiver { queue: Qpn(rqn), ..receiver },
            Dispatch::Indirect(rqtn) => {
                let table: &Rqt = self.detail_of((ObjectKind::IndirectionTable, rqtn))?;
                Receiver {
                    table_start: table.start,
                    table_size: table.rqs.len() as u32,
                    ..receiver
                }
            }
        })
    }
}

impl Session<'_> {
    /// The data path has a copy of a TIR in each rule that leads to it.
    fn write_rule(&self, index: u32, (rule, tir): (Rule, Option<u32>)) -> Outcome<()> {
        let receiver = tir.and_then(|tirn| self.firmware.receiver(tirn)).unwrap_or_default();
        self.steering()?.set_rule(index, Rule { receiver, ..rule });
        Ok(())
    }

    fn rewrite_rules(&self) -> Outcome<()> {
        self.firmware.steering.rules.iter().try_for_each(|(&at, &rule)| self.write_rule(at, rule))
    }

    /// Returns what the table then uses.
    fn write_table(&self, table: &Rqt) -> Outcome<Vec<Name>> {
        at_most("the size of an RQT", table.rqs.len() as u64, table.room)?;
        if table.rqs.is_empty() {
            return Err(Refusal::bad_value("the size of an RQT", 0_u8).into());
        }
        let uses: Vec<Name> = table.rqs.iter().map(|&rqn| (ObjectKind::Wq, rqn)).collect();
        uses.iter().try_for_each(|&name| self.usable(name).map(drop))?;
        let queues: Vec<Qpn> = table.rqs.iter().copied().map(Qpn).collect();
        self.steering()?.set_table_entries(table.start, &queues);
        Ok(uses)
    }
}

#[derive(Clone)]
struct Rqt {
    start: u32,
    room: u32,
    rqs: Vec<u32>,
}

pub struct CreateRqt {
    /// The most that it can be changed to hold.
    pub room: u32,
    pub rqs: Vec<u32>,
}

impl Command for CreateRqt {
    type Output = u32;

    fn opcode(&self) -> u16 {
        opcode::CREATE_RQT
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<u32> {
        const KIND: ObjectKind = ObjectKind::IndirectionTable;
        let Self { room, rqs } = self;
        at_most("the size of an RQT", room, MAX_RQT_SIZE)?;
        let start = session.firmware.steering.find_table_room(room);
        let table = Rqt { start: start.ok_or(Refusal::exhausted(KIND))?, room, rqs };
        let (start, uses) = (table.start, session.write_table(&table)?);
        let release = |session: &mut Session<'_>, name| {
            let start = session.detail::<Rqt>(name)?.start;
            session.firmware.steering.tables.remove(&start);
            Ok(())
        };
        let detail: Option<Box<dyn Any>> = Some(Box::new(table));
        let object = Object { uses, detail, release: Some(release), ..Object::default() };
        let rqtn = session.insert_numbered(KIND, object)?;
        session.firmware.steering.tables.insert(start, start + room);
        Ok(rqtn)
    }
}

pub struct ModifyRqt {
    pub rqtn: u32,
    pub rqs: Vec<u32>,
}

impl Command for ModifyRqt {
    type Output = ();

    fn opcode(&self) -> u16 {
        opcode::MODIFY_RQT
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<()> {
        let name = (ObjectKind::IndirectionTable, self.rqtn);
        let table = Rqt { rqs: self.rqs, ..*session.detail(name)? };
        session.replace_uses(name, session.write_table(&table)?)?;
        *session.detail(name)? = table;
        session.rewrite_rules()
    }
}

pub struct QueryRqt(pub u32);

impl Command for QueryRqt {
    type Output = CreateRqt;

    fn opcode(&self) -> u16 {
        opcode::QUERY_RQT
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<CreateRqt> {
        let Rqt { room, rqs, .. } =
            session.detail::<Rqt>((ObjectKind::IndirectionTable, self.0))?.clone();
        Ok(CreateRqt { room, rqs })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    /// To an RQ.
    Direct(u32),
    /// Through an RQT.
    Indirect(u32),
}

/// What a TIR takes of the frames that its own transport domain sends. Linux calls these bits
/// `self_lb_block`, though a set one lets frames in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Loopback {
    pub unicast: bool,
    pub multicast: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tir {
    pub domain: u32,
    pub dispatch: Dispatch,
    pub hash: Hash,
    pub loopback: Loopback,
}

pub struct CreateTir(pub Tir);

impl Command for CreateTir {
    type Output = u32;

    fn opcode(&self) -> u16 {
        opcode::CREATE_TIR
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<u32> {
        let target = match self.0.dispatch {
            Dispatch::Direct(rqn) => (ObjectKind::Wq, rqn),
            Dispatch::Indirect(rqtn) => (ObjectKind::IndirectionTable, rqtn),
        };
        let uses = super::domain_object(self.0.domain).into_iter().chain([target]).collect();
        let object = Object { uses, detail: Some(Box::new(self.0)), ..Object::default() };
        session.insert_numbered(ObjectKind::Tir, object)
    }
}

pub struct ModifyTir {
    pub tirn: u32,
    pub hash: Option<Hash>,
    pub loopback: Option<Loopback>,
}

impl Command for ModifyTir {
    type Output = ();

    fn opcode(&self) -> u16 {
        opcode::MODIFY_TIR
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<()> {
        let tir: &mut Tir = session.detail((ObjectKind::Tir, self.tirn))?;
        tir.hash = self.hash.unwrap_or(tir.hash);
        tir.loopback = self.loopback.unwrap_or(tir.loopback);
        session.rewrite_rules()
    }
}

pub struct QueryTir(pub u32);

impl Command for QueryTir {
    type Output = Tir;

    fn opcode(&self) -> u16 {
        opcode::QUERY_TIR
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<Tir> {
        session.detail((ObjectKind::Tir, self.0)).copied()
    }
}

/// For one destination. The rule's receiver is filled in from the TIR.
pub struct SetFlowTableEntry {
    pub rule: Rule,
    pub tir: Option<u32>,
}

impl Command for SetFlowTableEntry {
    type Output = u32;

    fn opcode(&self) -> u16 {
        opcode::SET_FLOW_TABLE_ENTRY
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<u32> {
        let counter =
            (self.rule.counter != 0).then_some((ObjectKind::FlowCounter, self.rule.counter));
        let uses: Vec<Name> =
            self.tir.map(|tirn| (ObjectKind::Tir, tirn)).into_iter().chain(counter).collect();
        uses.iter().try_for_each(|&name| session.usable(name).map(drop))?;
        // The lowest, since every frame is held against all up to the highest.
        let index =
            (0..MAX_RULES).find(|index| !session.firmware.steering.rules.contains_key(index));
        let index = index.ok_or(Refusal::exhausted(ObjectKind::Flow))?;
        session.write_rule(index, (self.rule, self.tir))?;
        session.firmware.steering.rules.insert(index, (self.rule, self.tir));
        let release = |session: &mut Session<'_>, (_, index): Name| {
            session.firmware.steering.rules.remove(&index);
            session.write_rule(index, (Rule::default(), None))
        };
        let object = Object { uses, release: Some(release), ..Object::default() };
        session.insert((ObjectKind::Flow, index), object);
        Ok(index)
    }
}

pub struct AllocFlowCounter;

impl Command for AllocFlowCounter {
    type Output = u32;

    fn opcode(&self) -> u16 {
        opcode::ALLOC_FLOW_COUNTER
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<u32> {
        let counter = session.free_number(ObjectKind::FlowCounter, 1..MAX_FLOW_COUNTERS)?;
        session.steering()?.read_counter(counter, true);
        session.insert((ObjectKind::FlowCounter, counter), Object::default());
        Ok(counter)
    }
}

/// Gives the frames, and their bytes.
pub struct QueryFlowCounter {
    pub counter: u32,
    pub clear: bool,
}

impl Command for QueryFlowCounter {
    type Output = [u64; 2];

    fn opcode(&self) -> u16 {
        opcode::QUERY_FLOW_COUNTER
    }

    fn run(self, session: &mut Session<'_>) -> Outcome<[u64; 2]> {
        session.object((ObjectKind::FlowCounter, self.counter))?;
        Ok(session.steering()?.read_counter(self.counter, self.clear))
    }
}
