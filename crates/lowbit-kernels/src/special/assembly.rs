//! Inline PTX. CubeCL has an operation for that, which only its C++ compiler knows.

use cubecl::ir::interfaces::side_effects::{MemoryEffect, MemoryEffectsOp};
use cubecl::ir::prelude::*;
use cubecl::ir::types::PointerType;
use cubecl::ir::{AddressSpace, Scope};
use cubecl_llvm::shared::to_llvm::ToLLVMDialect;
use cubecl_llvm::shared::to_llvm::insert::insert;
use cubecl_llvm::shared::to_llvm::ty::cube_type_to_llvm;
use pliron::builtin::attributes::StringAttr;
use pliron::opts::dce::SideEffects;
use pliron_llvm::llvm_attrs::{LlvmAttrValue, LlvmAttributesAttr};
use pliron_llvm::ops::{ExtractValueOp, InlineAsmOp};
use pliron_llvm::types::{StructLayout, StructType, VoidType};

/// It may touch any shared memory, and read through the pointers among its operands.
#[pliron_op(
    name = "lowbit.assembly",
    format,
    attributes = (lowbit_text: StringAttr, lowbit_constraints: StringAttr),
    verifier = "succ"
)]
pub struct AssemblyOp;

#[op_interface_impl]
impl SideEffects for AssemblyOp {
    fn has_side_effects(&self, _: &Context) -> bool {
        true
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for AssemblyOp {
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        let operands = self.get_operation().operands(ctx).into_iter();
        let pointers = operands.filter(|it| it.get_type(ctx).deref(ctx).is::<PointerType>());
        let shared = [MemoryEffect::ReadAllInSpace, MemoryEffect::WriteAllInSpace];
        pointers.map(MemoryEffect::Read).chain(shared.map(|it| it(AddressSpace::Shared))).collect()
    }
}

#[op_interface_impl]
impl ToLLVMDialect for AssemblyOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let operation = self.get_operation();
        let [text, constraints] =
            [self.get_attr_lowbit_text(ctx), self.get_attr_lowbit_constraints(ctx)]
                .map(|it| String::from(it.expect("`emit` has set it").clone()));
        let results = operation.results(ctx).into_iter();
        let types: Vec<_> = results.map(|it| cube_type_to_llvm(ctx, it.get_type(ctx))).collect();
        let (count, operands) = (types.len() as u32, operation.operands(ctx));
        let whole = match types[..] {
            [] => VoidType::get(ctx).into(),
            [only] => only,
            _ => StructType::get_unnamed(ctx, (types, StructLayout::Unpacked)).into(),
        };
        let call = InlineAsmOp::new(ctx, whole, operands, &text, &constraints, true);
        // Or LLVM might copy an instruction that a whole warp must come to into both arms of a branch.
        let mut attributes = LlvmAttributesAttr::new();
        attributes.set("convergent", LlvmAttrValue::Unit);
        call.set_attr_llvm_inline_asm_attrs(ctx, attributes);
        let whole = insert(ctx, rewriter, &call);
        let mut results = Vec::new();
        for field in 0..count {
            results.push(match count {
                1 => whole,
                _ => {
                    let part = ExtractValueOp::new(ctx, whole, vec![field])?;
                    insert(ctx, rewriter, &part)
                }
            });
        }
        rewriter.replace_operation_with_values(ctx, operation, results);
        Ok(())
    }
}

pub fn emit(
    scope: &Scope,
    text: String,
    constraints: String,
    results: Vec<TypeHandle>,
    operands: Vec<Value>,
) -> Vec<Value> {
    let ctx = scope.ctx_mut();
    let op = Operation::new(ctx, AssemblyOp::get_concrete_op_info(), results, operands, vec![], 0);
    let assembly = AssemblyOp { op };
    assembly.set_attr_lowbit_text(ctx, text.into());
    assembly.set_attr_lowbit_constraints(ctx, constraints.into());
    scope.register(&assembly);
    op.results(scope.ctx())
}
