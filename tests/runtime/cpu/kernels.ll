; Kernels for testing the driver, apart from the compiler.

define internal i64 @operand(ptr %operands, i64 %index) alwaysinline {
  %at = getelementptr i64, ptr %operands, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

define internal ptr @element(ptr %operands, i64 %index, i64 %position) alwaysinline {
  %address = call i64 @operand(ptr %operands, i64 %index)
  %array = inttoptr i64 %address to ptr
  %at = getelementptr i64, ptr %array, i64 %position
  ret ptr %at
}

; (to, from, amount): to[task] = from[task] + amount
define i32 @add(ptr %operands, i64 %task, ptr %scratch) {
  %to = call ptr @element(ptr %operands, i64 0, i64 %task)
  %from = call ptr @element(ptr %operands, i64 1, i64 %task)
  %amount = call i64 @operand(ptr %operands, i64 2)
  %value = load i64, ptr %from
  %sum = add i64 %value, %amount
  store i64 %sum, ptr %to
  ret i32 0
}

; (to, from, last): to[task] += from[last - task], which another thread wrote in the command before
define i32 @add_reversed(ptr %operands, i64 %task, ptr %scratch) {
  %last = call i64 @operand(ptr %operands, i64 2)
  %mirror = sub i64 %last, %task
  %to = call ptr @element(ptr %operands, i64 0, i64 %task)
  %from = call ptr @element(ptr %operands, i64 1, i64 %mirror)
  %old = load i64, ptr %to
  %value = load i64, ptr %from
  %sum = add i64 %old, %value
  store i64 %sum, ptr %to
  ret i32 0
}

; (statuses): returns statuses[task]
define i32 @fail(ptr %operands, i64 %task, ptr %scratch) {
  %at = call ptr @element(ptr %operands, i64 0, i64 %task)
  %status = load i32, ptr %at
  ret i32 %status
}

; (flags, scratches, awaited): counts itself in flags[0] and waits until that reaches `awaited`
define i32 @meet(ptr %operands, i64 %task, ptr %scratch) {
start:
  %arrivals = call ptr @element(ptr %operands, i64 0, i64 0)
  %note = call ptr @element(ptr %operands, i64 1, i64 %task)
  %awaited = call i64 @operand(ptr %operands, i64 2)
  store ptr %scratch, ptr %note
  atomicrmw add ptr %arrivals, i64 1 seq_cst
  br label %wait
wait:
  %arrived = load atomic i64, ptr %arrivals seq_cst, align 8
  %all = icmp sge i64 %arrived, %awaited
  br i1 %all, label %done, label %wait
done:
  ret i32 0
}

; (rounds): takes time
define i32 @dawdle(ptr %operands, i64 %task, ptr %scratch) {
start:
  %rounds = call i64 @operand(ptr %operands, i64 0)
  br label %again
again:
  %round = phi i64 [0, %start], [%next, %again]
  store volatile i64 %round, ptr %scratch
  %next = add i64 %round, 1
  %more = icmp slt i64 %next, %rounds
  br i1 %more, label %again, label %done
done:
  ret i32 0
}

; (memory): writes to the task's 4 KiB page
define i32 @touch(ptr %operands, i64 %task, ptr %scratch) {
  %position = mul i64 %task, 512
  %at = call ptr @element(ptr %operands, i64 0, i64 %position)
  store i64 %task, ptr %at
  ret i32 0
}

; (counter, first): counts the tasks from `first` on
define i32 @count(ptr %operands, i64 %task, ptr %scratch) {
  %first = call i64 @operand(ptr %operands, i64 1)
  %counts = icmp sge i64 %task, %first
  br i1 %counts, label %add, label %done
add:
  %counter = call ptr @element(ptr %operands, i64 0, i64 0)
  atomicrmw add ptr %counter, i64 1 monotonic
  br label %done
done:
  ret i32 0
}
