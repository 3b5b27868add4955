//! Operations of our own in CubeCL's IR, each of which its LLVM compiler turns into an intrinsic.

#![expect(dead_code, reason = "`cube_op` derives accessors for passes that we do not write")]

use cubecl::cuda::compiler::CudaBackend;
use cubecl::ir::prelude::*;
use cubecl::ir::{Pure, Scope};
use cubecl::prelude::{NativeExpand, unary_expand};
use cubecl_llvm::shared::intrinsic::call_op;
use cubecl_llvm::shared::to_llvm::ToLLVMDialect;

use super::function::Function;

macro_rules! instruction {
    ($operation:ident, $name:literal, $intrinsic:literal) => {
        #[cube_op(name = $name)]
        #[result_ty(same_as = input)]
        #[op_traits(Pure)]
        pub struct $operation {
            pub input: Value,
        }

        #[op_interface_impl]
        impl ToLLVMDialect for $operation {
            fn rewrite(
                &self,
                ctx: &mut Context,
                rewriter: &mut DialectConversionRewriter,
                _: &OperandsInfo,
            ) -> Result<()> {
                let input = self.input(ctx);
                let float = input.get_type(ctx);
                let call = call_op(ctx, $intrinsic, float, vec![input]);
                rewriter.insert_op(ctx, &call);
                let results = vec![call.get_result(ctx)];
                rewriter.replace_operation_with_values(ctx, self.get_operation(), results);
                Ok(())
            }
        }
    };
}

instruction!(Exp2Op, "lowbit.exp2", "llvm.nvvm.ex2.approx.ftz.f32");
instruction!(Log2Op, "lowbit.log2", "llvm.nvvm.lg2.approx.ftz.f");
instruction!(ReciprocalOp, "lowbit.reciprocal", "llvm.nvvm.rcp.approx.ftz.f");
instruction!(RootOp, "lowbit.root", "llvm.nvvm.sqrt.approx.f");

/// Another crate may have chosen CubeCL's C++ compiler, which does not know these operations.
pub fn is_compiler() -> bool {
    CudaBackend::default() == CudaBackend::Llvm
}

pub fn is_target(scope: &Scope) -> bool {
    let device = scope.state().device_properties.clone();
    device.is_some_and(|device| device.identity.fingerprint.starts_with("ptx_sm")) && is_compiler()
}

pub fn emit(scope: &Scope, x: NativeExpand<f32>, function: Function) -> NativeExpand<f32> {
    let result = match function {
        Function::Exp2 => unary_expand(scope, x.into(), Exp2Op::new),
        Function::Log2 => unary_expand(scope, x.into(), Log2Op::new),
        Function::Reciprocal => unary_expand(scope, x.into(), ReciprocalOp::new),
        Function::Root => unary_expand(scope, x.into(), RootOp::new),
    };
    result.into()
}
