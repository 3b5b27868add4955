//! The driver's graphs, as the capture of one stream makes them.

use super::{Out, Status, call};
use crate::Outcome;
use crate::device::{Device, Graph, Handle};

const GLOBAL_MODE: u32 = 0;
/// No allocation can be captured here, so no caller has to tell the other kinds apart.
const KERNEL_NODE: u32 = 0;

fn nodes(graph: Handle) -> Outcome<Graph> {
    let found = graph.owner()?.graphs.get(graph.index()).cloned().flatten();
    Ok(found.ok_or("the graph has been destroyed")?)
}

fn keep(device: &mut Device, graph: Graph) -> Handle {
    device.graphs.push(Some(graph));
    device.handle(device.graphs.len() - 1)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    call("cuStreamBeginCapture", || {
        require!(mode == GLOBAL_MODE, "mode {mode} is not simulated");
        let mut device = stream.owner()?;
        device.require_no_capture()?;
        device.capture = Some((stream, Graph::new()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    call("cuStreamEndCapture", || {
        let mut device = stream.owner()?;
        let capture = device.capture.take_if(|(captured, _)| *captured == stream);
        Ok(graph.write(keep(&mut device, capture.ok_or("the stream is not being captured")?.1)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphGetNodes(
    graph: Handle,
    list: *mut Handle,
    count: &mut usize,
) -> Status {
    call("cuGraphGetNodes", || {
        let len = nodes(graph)?.len();
        *count = if list.is_null() { len } else { len.min(*count) };
        for index in (0..*count).filter(|_| !list.is_null()) {
            // SAFETY: the caller has room for the count that it gave.
            unsafe { list.add(index).write(graph) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphNodeGetType(node: Handle, kind: Out<u32>) -> Status {
    call("cuGraphNodeGetType", || node.owner().map(|_| kind.write(KERNEL_NODE)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(made: Out<Handle>, graph: Handle, flags: u64) -> Status {
    call("cuGraphInstantiate", || {
        require!(flags == 0, "flags are not simulated");
        let nodes = nodes(graph)?;
        Ok(made.write(keep(&mut *graph.owner()?, nodes)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(graph: Handle, _stream: Handle) -> Status {
    call("cuGraphUpload", || nodes(graph))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(graph: Handle, stream: Handle) -> Status {
    call("cuGraphLaunch", || {
        let (nodes, mut device) = (nodes(graph)?, Device::current()?);
        device.counts.replays += 1;
        nodes.iter().try_for_each(|(name, work)| {
            device.run(stream, name, &**work).map_err(|fault| format!("{name}: {fault}"))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    call("cuGraphDestroy", || {
        nodes(graph)?;
        Ok(graph.owner()?.graphs[graph.index()].take())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(graph: Handle) -> Status {
    cuGraphDestroy(graph)
}
