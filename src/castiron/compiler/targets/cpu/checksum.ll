; A kernel that folds a piece of a file into 300 words with the same CRC-32, as fast as memory can be read.
;
; CRC-32's polynomial divides x^300 + x^155 + x^117 + x^89 + 1 (Sam Russell, "Chorba", 2024). Squaring doubles each
; exponent, so the same holds where the exponents count whole words. Adding a word into the words 145, 183, 211 and
; 300 places later therefore cancels it. That takes only XOR, so it needs no instruction that a CPU might lack.
;
; The operands are a table with a %Piece for each task, and room for 300 words for each. The scratch is a ring of
; the last 512 words that were cancelled.

%Piece = type {ptr, i64, i64} ; its address, its words (at least 300), the CRC's register before it

define internal ptr @in_ring(ptr %ring, i64 %index, i64 %back) alwaysinline {
  %earlier = sub i64 %index, %back
  %place = and i64 %earlier, 511
  %at = getelementptr <4 x i64>, ptr %ring, i64 %place
  ret ptr %at
}

define internal <4 x i64> @add_earlier(<4 x i64> %word, ptr %ring, i64 %index, i64 %back) alwaysinline {
  %at = call ptr @in_ring(ptr %ring, i64 %index, i64 %back)
  %earlier = load <4 x i64>, ptr %at
  %sum = xor <4 x i64> %word, %earlier
  ret <4 x i64> %sum
}

define internal <4 x i64> @folded(ptr %data, ptr %ring, i64 %index) alwaysinline {
  %at = getelementptr <4 x i64>, ptr %data, i64 %index
  ; The CPU's own prefetcher stops at the end of each page.
  %ahead = getelementptr i8, ptr %at, i64 2048
  call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 3, i32 1)
  %word = load <4 x i64>, ptr %at, align 1
  %a = call <4 x i64> @add_earlier(<4 x i64> %word, ptr %ring, i64 %index, i64 145)
  %b = call <4 x i64> @add_earlier(<4 x i64> %a, ptr %ring, i64 %index, i64 183)
  %c = call <4 x i64> @add_earlier(<4 x i64> %b, ptr %ring, i64 %index, i64 211)
  %d = call <4 x i64> @add_earlier(<4 x i64> %c, ptr %ring, i64 %index, i64 300)
  ret <4 x i64> %d
}

define i32 @checksum(ptr %operands, i64 %task, ptr %ring) {
start:
  %tables = load {ptr, ptr}, ptr %operands
  %pieces = extractvalue {ptr, ptr} %tables, 0
  %remainders = extractvalue {ptr, ptr} %tables, 1
  %piece.at = getelementptr %Piece, ptr %pieces, i64 %task
  %piece = load %Piece, ptr %piece.at
  %data = extractvalue %Piece %piece, 0
  %words = extractvalue %Piece %piece, 1
  %register = extractvalue %Piece %piece, 2
  %cancelled = sub i64 %words, 300
  br label %clear
clear:
  %place = phi i64 [0, %start], [%place.next, %clear]
  %place.at = getelementptr <4 x i64>, ptr %ring, i64 %place
  store <4 x i64> zeroinitializer, ptr %place.at
  %place.next = add i64 %place, 1
  %cleared = icmp eq i64 %place.next, 512
  br i1 %cleared, label %seed, label %clear
seed:
  ; Only the first word reads this place, and a CRC's register is added to the first four bytes.
  %before = call ptr @in_ring(ptr %ring, i64 0, i64 300)
  store i64 %register, ptr %before
  br label %test
test:
  %index = phi i64 [0, %seed], [%next, %cancel]
  %more = icmp slt i64 %index, %cancelled
  br i1 %more, label %cancel, label %keep
cancel:
  %word = call <4 x i64> @folded(ptr %data, ptr %ring, i64 %index)
  %word.at = call ptr @in_ring(ptr %ring, i64 %index, i64 0)
  store <4 x i64> %word, ptr %word.at
  %next = add i64 %index, 1
  br label %test
keep:
  %kept = phi i64 [0, %test], [%kept.next, %keep]
  %last = add i64 %cancelled, %kept
  %rest = call <4 x i64> @folded(ptr %data, ptr %ring, i64 %last)
  %last.at = call ptr @in_ring(ptr %ring, i64 %last, i64 0)
  store <4 x i64> zeroinitializer, ptr %last.at
  %rest.at = getelementptr [300 x <4 x i64>], ptr %remainders, i64 %task, i64 %kept
  store <4 x i64> %rest, ptr %rest.at, align 1
  %kept.next = add i64 %kept, 1
  %finished = icmp eq i64 %kept.next, 300
  br i1 %finished, label %done, label %keep
done:
  ret i32 0
}
